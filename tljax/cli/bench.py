"""Measure tokens per second, as llama-bench does."""

import argparse
import json
import statistics
from collections.abc import Callable

import tljax
from tljax.cli.shared import OpenedModel, add_model_options, at_least
from tljax.llm.decoding import Decoder
from tljax.llm.speed import decode_speed, fill, prompt_speed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", type=at_least(0), default=512, metavar="N", help="prompt tokens (%(default)s)")
    add("-n", "--decode", type=at_least(0), default=64, metavar="N", help="tokens to decode (%(default)s)")
    add(
        "-d",
        "--depth",
        type=at_least(0),
        default=0,
        metavar="N",
        help="context before decoding (%(default)s)",
    )
    add("-r", "--repetitions", type=at_least(1), default=3, metavar="N", help="runs to average (%(default)s)")
    add("--json", action="store_true", help="print one JSON object")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    opened = OpenedModel(args, predicts=True)
    if (longest := max(args.prompt, args.depth + args.decode)) > opened.config.context_length:
        raise ValueError(
            f"{longest:,} tokens do not fit the model's context of {opened.config.context_length:,}"
        )
    model = opened.load()
    decoder = Decoder(model)

    def mean(measure: Callable[[], float]) -> float:
        return statistics.mean(measure() for _ in range(args.repetitions))

    decoder.make_room(longest)
    prompt_speed(decoder, 2)  # Compiles both programs.
    prompt = mean(lambda: prompt_speed(decoder, args.prompt)) if args.prompt else None
    fill(decoder, args.depth)
    decode = mean(lambda: decode_speed(decoder, args.decode, args.depth)) if args.decode else None
    if args.json:
        mode = {"activations": model.activations, "kernel": tljax.kernel_name()}
        print(json.dumps({"prompt_tps": prompt, "decode_tps": decode} | mode))
        return
    for name, count, speed in (("prompt", args.prompt, prompt), ("decode", args.decode, decode)):
        if speed is not None:
            print(f"{name}, {count} tokens, {model.activations} activations: {speed:.1f} tokens/s")
