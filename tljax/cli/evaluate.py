"""Measure the loss and accuracy on a data set, or an embedding model's recall."""

import argparse
import contextlib
import json
import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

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
from tljax.llm.data.passages import Matches
from tljax.llm.evaluation.records import UNSCORED, Answer, Evaluation, answer_each, read_for
from tljax.llm.evaluation.retrieval import retrieve
from tljax.llm.files.outputs import check_output, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_options(parser)
    add("-o", "--output", type=expanded, metavar="ANSWERS.jsonl", help="each example's answer and loss")
    add("--max-length", type=at_least(2), metavar="N", help="truncate records to N tokens (keep them whole)")
    add("--query-prefix", metavar="TEXT", help="goes before each query, for an embedding model")
    add("--passage-prefix", metavar="TEXT", help="goes before each passage, for an embedding model")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    args.data.stat()  # A misspelt name should not wait for a download.
    opened = OpenedModel(args)
    output = None if jax.process_index() else args.output
    if output:
        check_output(output, "answers", [args.data, *opened.inputs])
    prefixes = {"query_prefix": args.query_prefix, "passage_prefix": args.passage_prefix}
    how = args.max_length, args.columns, args.encoding, prefixes
    with warnings.catch_warnings(action="ignore", category=data.DataWarning):  # The summary says it all.
        examples = read_for(opened.config, opened.tokenizer, args.data, *how)
    say(with_flags(examples.summary()))
    if isinstance(examples, Matches):
        retrieval = retrieve(opened.load(), examples)
        _written(retrieval.answers, output)
        print(f"mean reciprocal rank: {retrieval.mrr:.4f}")
        for cut, share in reversed(retrieval.recall.items()):
            print(f"recall at {cut}: {share:.4f}")
    else:
        each = answer_each(opened.load(), opened.tokenizer, examples)
        with require("tqdm").tqdm(each, total=len(examples), unit="example", leave=False) as shown:
            answers = _written(shown, output)
        _report(examples, answers)


def _written(answers: Iterable[Any], output: Path | None) -> list[Any]:
    kept = []
    with replacing(output) if output else contextlib.nullcontext() as stream:
        for answer in answers:
            kept.append(answer)
            if stream:
                fields = {key: value for key, value in answer._asdict().items() if value is not None}
                stream.write(json.dumps(fields, ensure_ascii=False).encode() + b"\n")
    return kept


def _report(examples: data.Examples, answers: list[Answer]) -> None:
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
