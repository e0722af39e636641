"""Write a model as a quantized GGUF file."""

import argparse

from tljax import llm
from tljax.cli.shared import say
from tljax.llm.compress.mixes import MIXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT.gguf")
    parser.add_argument("--type", default="Q4_K_M", help=f"one of {', '.join(MIXES)} (%(default)s)")


def run(args: argparse.Namespace) -> None:
    llm.quantize_file(args.model, args.out, args.type, progress=True)
    say(f"wrote {args.out}")
