"""Write one GGUF file that holds a model and what an adapter learned."""

import argparse
from collections import Counter

from tljax import llm
from tljax.cli.compare import print_comparison
from tljax.cli.shared import add_calibration_options, calibration_options, expanded, say
from tljax.llm.compress.mixes import MIXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("adapters", nargs="+", metavar="ADAPTER", help="a GGUF file or a PEFT folder; several add up")
    add("-o", "--output", required=True, type=expanded, metavar="OUT.gguf", help="the model to write")
    add(
        "--type",
        help=f"one of {', '.join(MIXES)} (default: for each tensor, the smallest that keeps its update)",
    )
    add_calibration_options(parser)


def run(args: argparse.Namespace) -> None:
    merged = llm.merge(
        args.model, args.adapters, args.output, args.type, progress=True, **calibration_options(args)
    )
    counts = ", ".join(f"{count} {type}" for type, count in Counter(merged.types.values()).most_common())
    megabytes = args.output.stat().st_size / 1e6
    say(f"wrote {args.output}, {megabytes:,.1f} MB; updated tensors: {counts or 'none'}")
    if merged.comparison:
        print_comparison(merged.comparison, "tokens that were not fitted")
    print(f"share of the update that survived: {merged.survived:.3f}")
