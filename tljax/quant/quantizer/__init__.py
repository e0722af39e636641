"""Turns float matrices into ggml's block formats."""

from tljax.quant.quantizer.encoding import WRITABLE, encode

__all__ = ["WRITABLE", "encode"]
