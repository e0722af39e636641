"""Train a LoRA adapter through the packed weights."""

import argparse
import dataclasses
import io
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

import tljax
from tljax.cli.shared import add_data_options, at_least, expanded, say, with_flags
from tljax.llm import Config, Tokenizer, data
from tljax.llm.files import open_model
from tljax.llm.lora import parallel
from tljax.llm.lora.finetuning import reporting
from tljax.llm.lora.options import LEAST_COUNTS, SCHEDULES, Options
from tljax.llm.lora.plan import Plan
from tljax.llm.lora.run import Run
from tljax.quant.matmul import ACTIVATIONS

_DEFAULTS = dataclasses.asdict(Options())
_SHOWN_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def option(name: str, help: str, to: Any = parser, **how: Any) -> None:
        """A field of Options. It stays None unless given, so that a resumed run can keep its own value."""
        default = _DEFAULTS[name.replace("-", "_")]
        shown = "" if default is None or isinstance(default, tuple) else f" ({default})"
        to.add_argument(f"--{name}", help=help + shown, **how)

    def count(name: str, help: str, to: Any = parser) -> None:
        option(name, help, to, type=at_least(LEAST_COUNTS.get(name.replace("-", "_"), 1)), metavar="N")

    add_data_options(parser)
    add("-o", "--output", type=expanded, metavar="ADAPTER.gguf", help="the adapter to write")
    add("--dry-run", action="store_true", help="show the counts and what would be learned, and stop")
    parser.set_defaults(usage_error=parser.error)
    start, length, held_out = (parser.add_mutually_exclusive_group() for _ in range(3))
    start.add_argument(
        "--resume", action="store_true", help="continue from the checkpoint beside the adapter"
    )
    start.add_argument("--overwrite", action="store_true", help="start again although there is a checkpoint")
    count("steps", "optimizer steps in all", to=length)
    count("epochs", "passes over the data, without --steps", to=length)
    count("rank", "the rank of each update")
    option("alpha", "updates are scaled by alpha / rank (twice the rank)", type=float)
    option("targets", "matrices to adapt (all linear layers)", type=_names, metavar="attn_q,attn_v")
    option("lr", "Adam's learning rate", type=float)
    count("warmup", "steps in which the rate rises")
    option("schedule", "how the rate falls after that", choices=SCHEDULES)
    option("beta", "for chosen and rejected pairs: how near DPO stays to the model (0.1)", type=float)
    count("batch-size", "examples at a time, over all devices")
    count("accumulate", "batches in a step")
    count("max-length", "tokens kept of an example")
    count("held-out", "examples kept out of training (5%%, at most 32)", to=held_out)
    held_out.add_argument(
        "--held-out-data", type=expanded, metavar="FILE", help="a file to use instead of those"
    )
    count("eval-every", "steps between held-out losses")
    count("save-every", "steps between checkpoints")
    count("seed", "decides the first adapter and the order of examples")
    option("remat", "compute layers twice to save memory (when large)", action=argparse.BooleanOptionalAction)
    option(
        "activations",
        "by default integer on a CPU, which is the fastest, and f32 elsewhere",
        choices=ACTIVATIONS,
    )
    add("--coordinator", metavar="HOST:PORT", help="where process 0 of a run on several hosts listens")
    add("--processes", type=at_least(1), metavar="N", help="how many take part")
    add("--process-id", type=at_least(0), metavar="I", help="which of them this is, from 0")


def run(args: argparse.Namespace) -> None:
    cluster = (args.coordinator, args.processes, args.process_id)
    if 0 < cluster.count(None) < len(cluster):
        raise ValueError("a run on several hosts needs all of --coordinator, --processes and --process-id")
    tell = _ignore if args.process_id else lambda line: say(with_flags(line))
    chosen = {name: value for name, value in vars(args).items() if name in _DEFAULTS and value is not None}
    how = {name: getattr(args, name) for name in ("held_out_data", "resume", "overwrite")}
    if args.output is None and not args.dry_run:
        args.usage_error("the following arguments are required: -o/--output")
    if args.dry_run:
        _show(args.model, [args.data, *filter(None, [args.held_out_data])], Options(**chosen))
        return
    plan = Plan(args.model, args.data, args.output, chosen, say=tell, **how)
    tell(f"training on {len(plan.examples):,} examples, holding out {len(plan.held_out):,}")
    if args.coordinator is not None:
        say(f"waiting for all {args.processes} processes to reach {args.coordinator}")
        parallel.connect(*cluster)
    devices = jax.devices()
    training = Run(plan, devices)
    tell(
        f"kernel: {tljax.kernel_name()}, {training.options.activations} activations, devices: {len(devices)}"
    )
    try:
        with _noting_signals() as interrupted, reporting(plan, not args.process_id, sys.stdout) as report:
            training.train(report, interrupted)
    except KeyboardInterrupt:
        tell(f"saved step {training.good_step:,} in {plan.outputs.checkpoint}; continue with --resume")
        raise
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError("out of memory: lower --batch-size or --max-length, or pass --remat") from error
        if args.coordinator is not None:
            raise ConnectionError(f"the run stopped at step {training.good_step:,}: {error}") from error
        raise
    tell(f"wrote {plan.outputs.adapter}, with metrics in {plan.outputs.metrics}")


def _show(model: str, paths: list[Path], options: Options) -> None:
    for path in paths:
        path.stat()  # A misspelt name should not wait for a download.
    file = open_model(model)
    tokenizer = Tokenizer.from_file(file)
    max_length = min(options.max_length, Config.from_file(file).context_length)
    datasets = [data.read(path, tokenizer, max_length, options.columns) for path in paths]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack the data's characters.
    for dataset in datasets:
        print(with_flags(dataset.summary()))
    print("Learned tokens are between [[ and ]].")
    for number, item in enumerate(datasets[0][:_SHOWN_EXAMPLES], 1):
        sides = item._asdict() if isinstance(item, data.Pair) else {"example": item}
        for title, example in sides.items():
            print(f"\n--- {title} {number}, {len(example.tokens):,} tokens\n{_marked(tokenizer, example)}")


def _marked(tokenizer: Tokenizer, example: data.Example) -> str:
    stream, parts = tokenizer.stream(special=True), []
    learned = [False, *example.mask[1:]]  # Nothing predicts the first token.
    for is_learned, run in itertools.groupby(
        zip(example.tokens, learned, strict=True), key=lambda pair: pair[1]
    ):
        text = "".join(stream.push(token) for token, _ in run)
        parts.append(f"[[{text}]]" if is_learned else text)
    return "".join(parts) + stream.flush()


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _ignore(_: object) -> None:
    """Only the first process speaks."""


@contextmanager
def _noting_signals() -> Iterator[Callable[[], bool]]:
    """Tells whether a signal to stop came, so that processes stop together. A second stops at once."""
    noted, hang_up = threading.Event(), getattr(signal, "SIGHUP", None)

    def note(number: int, _: object) -> None:
        # A terminal that closes may send two hang-ups, and the second must not cut the checkpoint short.
        if noted.is_set() and number != hang_up:
            raise KeyboardInterrupt
        noted.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:  # nohup means to go on.
        numbers.append(hang_up)
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield noted.is_set
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
