"""Train a LoRA adapter through the packed weights."""

import argparse
import dataclasses
import io
import itertools
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from tljax.cli.cluster import add_device_options, check_cluster, join_cluster
from tljax.cli.shared import add_data_options, at_least, expanded, say, with_flags
from tljax.llm import Tokenizer, data
from tljax.llm.data.passages import Match, Text
from tljax.llm.files import open_model
from tljax.llm.files.loading import read_config
from tljax.llm.lora.objective import objective_for
from tljax.llm.lora.options import Options
from tljax.llm.lora.run import Run

_SHOWN_EXAMPLES = 3
_SAME_SIGNAL_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_options(parser)
    add("-o", "--output", type=expanded, metavar="ADAPTER.gguf", help="the adapter to write")
    add("--dry-run", action="store_true", help="show the counts and what would be learned, and stop")
    add("--resume", action="store_true", help="continue from the checkpoint beside the adapter")
    add(
        "--overwrite",
        action="store_true",
        help="replace a trained adapter and, without --resume, its checkpoint",
    )
    for option in dataclasses.fields(Options):
        if option.name not in ("columns", "encoding"):  # These came with the data.
            add(f"--{option.name.replace('_', '-')}", **_flag(**option.metadata))
    add("--held-out-data", type=expanded, metavar="FILE", help="validation data, in place of --held-out")
    add_device_options(parser)
    parser.set_defaults(usage_error=parser.error)


def _flag(type: type, help: str, least: int, choices: Any) -> dict[str, Any]:
    """A flag has no default of its own, so that a resumed run can keep its value."""
    by_type: dict[Any, dict[str, Any]] = {
        int: {"type": at_least(least), "metavar": "N"},
        float: {"type": float},
        str: {"choices": choices},
        bool: {"action": argparse.BooleanOptionalAction},
        tuple: {"type": lambda text: text.replace(",", " ").split(), "metavar": "NAME,NAME"},
    }
    return by_type[type] | {"help": help.replace("%", "%%")}


def run(args: argparse.Namespace) -> None:
    check_cluster(args)
    given = {option.name: getattr(args, option.name) for option in dataclasses.fields(Options)}
    if args.dry_run:
        return _show(args.model, [args.data, *filter(None, [args.held_out_data])], Options().changed(given))
    if args.output is None:
        args.usage_error("the following arguments are required: -o/--output")
    tell = (lambda line: None) if args.process_id else lambda line: say(with_flags(line))
    training = Run(
        args.model, args.data, args.output, given, args.held_out_data, args.resume, args.overwrite, tell
    )
    join_cluster(args)
    try:
        with _noting_signals() as interrupted:
            training.train(jax.devices(), sys.stdout, interrupted, args.mesh)
    except jax.errors.JaxRuntimeError as error:
        if args.coordinator is None:
            raise
        raise ConnectionError(f"the run stopped at step {training.step:,}: {error}") from error


def _show(model: str, paths: list[Path], options: Options) -> None:
    for path in paths:
        path.stat()  # A misspelt name should not wait for a download.
    file = open_model(model)
    tokenizer = Tokenizer.from_file(file)
    objective = objective_for(read_config(file), tokenizer)
    with warnings.catch_warnings(action="ignore", category=data.DataWarning):  # The summary says it all.
        datasets = [objective.read(path, options.max_length, options) for path in paths]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack the data's characters.
    for dataset in datasets:
        print(with_flags(dataset.summary()))
    if isinstance(datasets[0], data.Examples):
        print("Learned tokens are between [[ and ]].")
    for number, item in enumerate(datasets[0][:_SHOWN_EXAMPLES], 1):
        for title, example in _titled(item):
            print(f"\n--- {title} {number}, {len(example.tokens):,} tokens\n{_marked(tokenizer, example)}")


def _titled(item: Any) -> list[tuple[str, Any]]:
    if isinstance(item, Match):
        return [
            ("query", item.query),
            ("passage", item.passage),
            *(("negative", own) for own in item.negatives),
        ]
    return list(item._asdict().items()) if isinstance(item, data.Pair) else [("example", item)]


def _marked(tokenizer: Tokenizer, example: data.Example | Text) -> str:
    if isinstance(example, Text):
        return tokenizer.decode(example.tokens, special=True)
    stream, parts = tokenizer.stream(special=True), []
    learned = [False, *example.mask[1:]]  # Nothing predicts the first token.
    for is_learned, run in itertools.groupby(
        zip(example.tokens, learned, strict=True), key=lambda pair: pair[1]
    ):
        text = "".join(stream.push(token) for token, _ in run)
        parts.append(f"[[{text}]]" if is_learned else text)
    return "".join(parts) + stream.flush()


@contextmanager
def _noting_signals() -> Iterator[Callable[[], bool]]:
    """Tells whether a signal to stop came, so that the step is finished and processes stop together."""
    noted: list[float] = []
    hang_up = getattr(signal, "SIGHUP", None)

    def note(number: int, _: object) -> None:
        # `timeout` and a closing terminal send their signal twice. Only a second Ctrl-C abandons the step.
        if noted and number == signal.SIGINT and time.monotonic() - noted[0] > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt
        noted.append(time.monotonic())

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:  # nohup means to go on.
        numbers.append(hang_up)
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(noted)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
