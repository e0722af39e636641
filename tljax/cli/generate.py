"""Answer a prompt, or with no prompt, chat."""

import argparse
import sys

import jax

from tljax import llm
from tljax.cli.shared import OpenedModel, add_model_options, at_least, expanded, say
from tljax.llm.files.disk import parse_json
from tljax.llm.generation import CONTINUATION_TOKENS, Completion, Framing, Sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", action="append", help="give it several times to answer a batch together")
    add(
        "-n",
        "--max-tokens",
        type=at_least(0),
        metavar="N",
        help=f"the most tokens in an answer (no limit in a chat; {CONTINUATION_TOKENS} for a plain text)",
    )
    add("--temp", type=float, metavar="T", help=f"0 always takes the likeliest token ({Sampling.temp})")
    add("--top-p", type=float, metavar="P", help=f"the share of probability to draw from ({Sampling.top_p})")
    add(
        "--top-k",
        type=at_least(0),
        metavar="K",
        help=f"the most tokens to draw from, 0 for all ({Sampling.top_k})",
    )
    add(
        "--min-p",
        type=float,
        metavar="P",
        help=f"the least probability to draw, as a share of the largest ({Sampling.min_p})",
    )
    add(
        "--repeat-penalty",
        type=float,
        metavar="R",
        help=f"divides the logits of recent tokens ({Sampling.repeat_penalty})",
    )
    add(
        "--repeat-last-n",
        type=at_least(-1),
        metavar="N",
        help=f"how many are recent, -1 for all ({Sampling.repeat_last_n})",
    )
    add(
        "--seed",
        type=at_least(-1),
        metavar="S",
        help=f"one seed gives one answer; -1 is fresh ({Sampling.seed})",
    )
    add(
        "--stop", action="append", metavar="TEXT", help="end an answer before this text; there may be several"
    )
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--tools", type=expanded, metavar="FILE", help="a JSON list of the functions that the model may call")
    add("--think", action=argparse.BooleanOptionalAction, help="set the template's enable_thinking")
    add("--chat-template-kwargs", default="{}", metavar="JSON", help="an object of more variables for it")
    parser.epilog = "A model's own sampling settings replace the defaults shown."
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    given = {name: value for name in vars(Sampling()) if (value := getattr(args, name)) is not None}
    Sampling(**given)  # A bad setting should not wait for the model.
    variables = parse_json("--chat-template-kwargs", args.chat_template_kwargs)
    variables |= {} if args.think is None else {"enable_thinking": args.think}
    tools = args.tools and parse_json(args.tools, args.tools.read_bytes(), list)
    framing, opened = Framing(args.raw, args.system, tools, variables), OpenedModel(args, predicts=True)
    if args.prompt is None and (args.raw or not opened.tokenizer.has_chat_template):
        cause = "--raw continues a text" if args.raw else f"{args.model} has no chat template"
        raise ValueError(f"{cause}, so there is no chat: give a prompt with -p")
    if args.prompt is None and jax.process_count() > 1:
        raise ValueError("a chat reads one terminal, so it cannot span processes: give a prompt with -p")
    for prompt in args.prompt or ():
        framing.encode(opened.config, opened.tokenizer, prompt)
    model, options = opened.load(), given | vars(framing)
    if args.prompt is None:
        del options["raw"]
        _chat(llm.Chat(model, opened.tokenizer, **options))
    elif len(args.prompt) == 1:
        pieces = llm.stream(model, opened.tokenizer, args.prompt[0], details=True, **options)
        for piece in pieces:
            _show(piece.text)
        _end(piece.finish_reason)
    else:
        answers: list[Completion] = llm.generate(
            model, opened.tokenizer, args.prompt, details=True, **options
        )
        for number, answer in enumerate(answers, 1):
            _show("\n" * (number > 1) + answer.text)
            _end(answer.finish_reason, f"answer {number}")


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _end(reason: str | None, what: str = "the answer") -> None:
    print(flush=True)
    if reason == "max_tokens":
        say(f"tljax: {what} was cut at its limit of tokens: allow more with -n")
    elif reason == "context":
        say(f"tljax: {what} was cut because the model's context is full")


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
            for piece in chat.stream(message):
                _show(piece)
            _end(chat.finish_reason)
        except ValueError as error:
            if not typed:
                raise
            say(f"tljax: {error}")
