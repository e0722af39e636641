"""Turns float matrices into ggml's block formats."""

from tljax.quant.quantizer.encoding import encode

__all__ = ["encode"]
