"""Measure the loss on a data set, and how many answers match exactly."""

import argparse
import contextlib
import json

from tljax._extras import require
from tljax.cli.shared import (
    OpenedModel,
    add_data_options,
    add_model_options,
    at_least,
    expanded,
    say,
    with_flags,
)
from tljax.llm import data
from tljax.llm.answering import MAX_LENGTH, Evaluation, answer_each
from tljax.llm.files.disk import writing_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_options(parser)
    add(
        "-o",
        "--output",
        type=expanded,
        metavar="ANSWERS.jsonl",
        help="a file for each example's answer and loss",
    )
    add(
        "--max-length",
        type=at_least(2),
        default=MAX_LENGTH,
        metavar="N",
        help="tokens kept of an example (%(default)s)",
    )
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    args.data.stat()  # A misspelt name should not wait for a download.
    opened = OpenedModel(args)
    if args.output:
        opened.refuse_input(args.output, args.data)
    examples = data.read(
        args.data, opened.tokenizer, min(args.max_length, opened.config.context_length), args.columns
    )
    say(with_flags(examples.summary()))
    answers = []
    with contextlib.ExitStack() as stack:
        if stream := args.output:
            stack.enter_context(writing_to(args.output))
            stream = stack.enter_context(args.output.open("w", encoding="utf-8"))
        each = answer_each(opened.load(), opened.tokenizer, examples)
        for answer in require("tqdm").tqdm(each, total=len(examples), unit="example", leave=False):
            answers.append(answer)
            if stream:
                fields = {key: value for key, value in answer._asdict().items() if value is not None}
                print(json.dumps(fields, ensure_ascii=False), file=stream)
    result, matches = Evaluation.of(answers), [answer.match for answer in answers]
    print(f"loss: {result.loss:.4f}")
    if result.preferred is not None:
        print(f"chosen is likelier: {result.preferred:.4f}")
    if unasked := matches.count(None):
        say(f"{unasked:,} examples count only in the loss: they have no prompt, or their answer is truncated")
    if result.exact_match is not None:
        print(f"exact match, {matches.count(True):,} of {len(matches) - unasked:,}: {result.exact_match:.4f}")
