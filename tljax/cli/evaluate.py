"""Measure the loss on a data set, and how many answers or choices are right."""

import argparse
import contextlib
import json
import math
import warnings

import jax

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
from tljax.llm.evaluation.records import UNSCORED, Evaluation, answer_each
from tljax.llm.files.outputs import check_output, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_options(parser)
    add("-o", "--output", type=expanded, metavar="ANSWERS.jsonl", help="each example's answer and loss")
    add("--max-length", type=at_least(2), metavar="N", help="truncate records to N tokens (keep them whole)")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    args.data.stat()  # A misspelt name should not wait for a download.
    opened = OpenedModel(args)
    output = None if jax.process_index() else args.output
    if output:
        check_output(output, "answers", [args.data, *opened.inputs])
    tokenizer, context = opened.tokenizer, opened.config.context_length
    with warnings.catch_warnings(action="ignore", category=data.DataWarning):  # The summary says it all.
        examples = data.read(
            args.data,
            tokenizer,
            args.max_length,
            args.columns,
            context=context,
            encoding=args.encoding,
            choices=True,
        )
    say(with_flags(examples.summary()))
    answers = []
    with replacing(output) if output else contextlib.nullcontext() as stream:
        each = answer_each(opened.load(), tokenizer, examples)
        for answer in require("tqdm").tqdm(each, total=len(examples), unit="example", leave=False):
            answers.append(answer)
            if stream:
                fields = {key: value for key, value in answer._asdict().items() if value is not None}
                stream.write(json.dumps(fields, ensure_ascii=False).encode() + b"\n")
    result = Evaluation.of(examples, answers)
    print(f"loss: {result.loss:.4f}")
    if result.preferred is not None:
        print(f"chosen is likelier: {result.preferred:.4f}")
    if result.unscored:
        say(f"{result.unscored:,} of {examples.records:,} {UNSCORED}")
    if result.accuracy is not None:
        by_length = _share([answer.correct_by_length for answer in answers], result.accuracy_by_length_error)
        print(f"accuracy by length, {by_length}")
        print(f"accuracy, {_share([answer.correct for answer in answers], result.accuracy_error)}")
    if result.exact_match is not None:
        print(f"exact match, {_share([answer.match for answer in answers])}")


def _share(flags: list[bool | None], error: float | None = None) -> str:
    right, asked = flags.count(True), len(flags) - flags.count(None)
    spread = "" if error is None or math.isnan(error) else f" (standard error {error:.4f})"
    return f"{right:,} of {asked:,}{spread}: {right / asked:.4f}"
