"""Answer a prompt, or with no prompt, chat."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator

from tljax import llm
from tljax.cli.shared import OpenedModel, add_model_options, at_least, say
from tljax.llm.generation import Sampling, encode_prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", action="append", help="give it several times to answer a batch together")
    add(
        "-n", "--max-tokens", type=at_least(0), metavar="N", help="the most tokens in an answer (%(default)s)"
    )
    add("--temp", type=float, metavar="T", help="0 always takes the likeliest token (%(default)s)")
    add("--top-p", type=float, metavar="P", help="the share of probability to draw from (%(default)s)")
    add(
        "--top-k", type=at_least(0), metavar="K", help="the most tokens to draw from, 0 for all (%(default)s)"
    )
    add(
        "--min-p",
        type=float,
        metavar="P",
        help="the least probability to draw, as a share of the largest (%(default)s)",
    )
    add("--seed", type=at_least(0), metavar="S", help="one seed always gives one answer (%(default)s)")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.set_defaults(**dataclasses.asdict(Sampling()))
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    options = dataclasses.asdict(
        Sampling(args.max_tokens, args.temp, args.top_p, args.top_k, args.min_p, args.seed)
    )
    opened = OpenedModel(args)
    if args.prompt is None and (args.raw or not opened.tokenizer.has_chat_template):
        cause = "--raw continues a text" if args.raw else f"{args.model} has no chat template"
        raise ValueError(f"{cause}, so there is no chat: give a prompt with -p")
    for prompt in args.prompt or ():
        encode_prompt(opened.config, opened.tokenizer, prompt, args.raw)
    model = opened.load()
    if args.prompt is None:
        _chat(llm.Chat(model, opened.tokenizer, **options))
    elif len(args.prompt) == 1:
        _show(llm.stream(model, opened.tokenizer, args.prompt[0], raw=args.raw, **options))
    else:
        _show(
            iter(["\n\n".join(llm.generate(model, opened.tokenizer, args.prompt, raw=args.raw, **options))])
        )


def _show(pieces: Iterator[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for piece in pieces:
        print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(flush=True)


def _chat(chat: llm.Chat) -> None:
    typed = sys.stdin.isatty()
    if typed:
        say("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        if typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if not (message := line.removeprefix("\ufeff").strip()):
            continue
        try:
            _show(chat.stream(message))
        except ValueError as error:
            if not typed:
                raise
            say(f"tljax: {error}")
