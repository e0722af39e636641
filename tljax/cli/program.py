"""Picks the command, and turns a user's mistake into one line."""

import argparse
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax

import tljax
from tljax.cli import (
    bench,
    compare,
    embed,
    evaluate,
    export,
    finetune,
    generate,
    inspect,
    merge,
    perplexity,
    process,
    quantize,
)
from tljax.cli.shared import say, with_flags

_COMMANDS = (
    generate,
    embed,
    quantize,
    perplexity,
    compare,
    finetune,
    evaluate,
    merge,
    export,
    bench,
    inspect,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        process.prepare()
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.version and "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if args.version:
                print(_version())
            else:
                process.keep_compiled_programs()
                args.run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        say("\ntljax: interrupted")
        return 130
    except process.Terminated as stop:
        return 128 + stop.number
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the exit complains once more.
        return 141
    except (ValueError, OSError, ModuleNotFoundError, MemoryError, FloatingPointError) as error:
        say(f"tljax: {with_flags(_one_line(error))}")
        return 1
    except (RuntimeError, AssertionError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            say(f"tljax: out of memory: {str(error).splitlines()[0]}")
        elif cause := process.missing_platform():
            say(f"tljax: {cause}")
        else:
            raise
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


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not process.healed_cache(str(message)):
        say(f"tljax: {with_flags(str(message))}")


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__
