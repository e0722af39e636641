"""Answer a prompt, or with no prompt, chat."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator

from tljax import llm
from tljax.cli.shared import OpenedModel, add_model_options, at_least, expanded, say
from tljax.llm.choosing import Sampling
from tljax.llm.data.sources import read_text
from tljax.llm.files.disk import parse_json
from tljax.llm.prompts import Framing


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
    add("--repeat-penalty", type=float, metavar="R", help="divides the logits of recent tokens (%(default)s)")
    add(
        "--repeat-last-n",
        type=at_least(-1),
        metavar="N",
        help="how many are recent, -1 for all (%(default)s)",
    )
    add("--seed", type=at_least(-1), metavar="S", help="one seed gives one answer; -1 is fresh (%(default)s)")
    add(
        "--stop", action="append", metavar="TEXT", help="end an answer before this text; there may be several"
    )
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--tools", type=expanded, metavar="FILE", help="a JSON list of the functions that the model may call")
    add("--think", action=argparse.BooleanOptionalAction, help="set the template's enable_thinking")
    add("--chat-template-kwargs", default="{}", metavar="JSON", help="an object of more variables for it")
    parser.set_defaults(**vars(Sampling()) | {"stop": []})
    parser.epilog = "A model's own sampling settings replace the defaults shown."
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Sampling)})
    variables = parse_json("--chat-template-kwargs", args.chat_template_kwargs)
    variables |= {} if args.think is None else {"enable_thinking": args.think}
    tools = args.tools and parse_json(args.tools, read_text(args.tools), list)
    framing, opened = Framing(args.raw, args.system, tools, variables), OpenedModel(args)
    if args.prompt is None and (args.raw or not opened.tokenizer.has_chat_template):
        cause = "--raw continues a text" if args.raw else f"{args.model} has no chat template"
        raise ValueError(f"{cause}, so there is no chat: give a prompt with -p")
    for prompt in args.prompt or ():
        framing.encode(opened.config, opened.tokenizer, prompt)
    model, options = opened.load(), vars(sampling) | vars(framing)
    if args.prompt is None:
        del options["raw"]
        _chat(llm.Chat(model, opened.tokenizer, **options))
    elif len(args.prompt) == 1:
        _show(llm.stream(model, opened.tokenizer, args.prompt[0], **options))
    else:
        _show(iter(["\n\n".join(llm.generate(model, opened.tokenizer, args.prompt, **options))]))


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
