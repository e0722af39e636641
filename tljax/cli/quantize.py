"""Write a model as a quantized GGUF file."""

import argparse
import os

from tljax import llm
from tljax.cli.compare import print_comparison
from tljax.cli.shared import add_calibration_options, calibration_options, say
from tljax.llm.compress.mixes import MIXES
from tljax.llm.compress.quantize import DEFAULT_MIX


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT.gguf")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--type", help=f"one of {', '.join(MIXES)} ({DEFAULT_MIX})")
    either.add_argument(
        "--size", metavar="80MB", help="calibrate, with the types that are closest within this size"
    )
    add_calibration_options(parser)
    parser.add_argument("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    parser.add_argument(
        "--tensor-type",
        action="append",
        default=[],
        type=_pattern_and_type,
        metavar="PATTERN=TYPE",
        help="a format for the matrices whose names match a regular expression; the first match decides",
    )


def run(args: argparse.Namespace) -> None:
    patterns: dict[str, str] = {}
    for pattern, type in args.tensor_type:
        patterns.setdefault(pattern, type)
    comparison = llm.quantize_file(
        args.model,
        args.out,
        DEFAULT_MIX if args.type is None else args.type,
        progress=True,
        imatrix=args.imatrix,
        size=args.size,
        tensor_types=patterns,
        **calibration_options(args),
    )
    say(f"wrote {args.out}, {os.path.getsize(os.path.expanduser(args.out)) / 1e6:,.1f} MB")
    if comparison:
        print_comparison(comparison, "tokens that were not fitted")


def _pattern_and_type(text: str) -> tuple[str, str]:
    pattern, _, type = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected PATTERN=TYPE, such as ffn_down=Q6_K, got {text!r}")
    return pattern, type
