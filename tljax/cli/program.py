"""Picks the command, and turns a user's mistake into one line."""

import argparse
import gc
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

import tljax
from tljax.cli import (
    bench,
    compare,
    evaluate,
    export,
    finetune,
    generate,
    inspect,
    merge,
    perplexity,
    quantize,
)
from tljax.cli.shared import say, with_flags

_COMMANDS = (generate, quantize, perplexity, compare, finetune, evaluate, merge, export, bench, inspect)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _collect_garbage_rarely()
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.version and "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"tljax: {with_flags(str(message))}")
            if args.version:
                print(_version())
            else:
                _keep_compiled_programs()
                args.run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        say("\ntljax: interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the exit complains once more.
        return 141
    except (ValueError, OSError, ModuleNotFoundError, MemoryError, FloatingPointError) as error:
        say(f"tljax: {with_flags(_one_line(error))}")
        return 1
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        say(f"tljax: out of memory: {str(error).splitlines()[0]}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tljax", description="Run, quantize and fine-tune GGUF language models in JAX.")
    parser.add_argument("--version", action="store_true", help="show the versions, the device and the kernel")
    commands = parser.add_subparsers(metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        if leading := getattr(module, "LEADING_ARGUMENT", None):
            command.add_argument(leading[0], metavar=leading[0].upper(), help=leading[1])
        command.add_argument("model", metavar="MODEL", help="a GGUF file, a checkpoint folder or a hub id")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _version() -> str:
    try:
        version = importlib.metadata.version("tljax")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    device = jax.devices()[0].device_kind
    return f"tljax {version}, jax {jax.__version__}, device {device}, kernel {tljax.kernel_name()}"


def _collect_garbage_rarely() -> None:
    """Walking the objects that the imports made, and those of tracing, takes a tenth of a short run."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or there is nowhere to write."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tljax", "compiled")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__
