"""What the commands that run a model have in common."""

import argparse
import functools
import sys
from collections.abc import Callable

import jax

import tljax
from tljax.llm import Config, Model, Tokenizer
from tljax.llm.files import open_model
from tljax.llm.files.adapter import read_adapter
from tljax.llm.files.control_vector import read_control_vector
from tljax.llm.files.loading import read_model
from tljax.llm.model.low_rank import targets_among
from tljax.quant.matmul import ACTIVATIONS


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def _scaled_files(text: str) -> list[tuple[str, float]]:
    """llama.cpp's form: FILE:STRENGTH, or several with commas between."""
    try:
        return [
            (path, float(strength)) for path, strength in (item.rsplit(":", 1) for item in text.split(","))
        ]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected FILE:STRENGTH, such as happy.gguf:0.8, got {text!r}"
        ) from None


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="FILE", help="a GGUF adapter to apply")
    parser.add_argument(
        "--control-vector",
        action="append",
        default=[],
        metavar="FILE",
        help="a control vector to add; several add up",
    )
    parser.add_argument(
        "--control-vector-scaled",
        action="extend",
        default=[],
        type=_scaled_files,
        metavar="FILE:STRENGTH",
        help="the same, at another strength than 1",
    )
    parser.add_argument("--activations", choices=ACTIVATIONS, help="default: int8 on a CPU, f32 elsewhere")


class OpenedModel:
    """A model whose weights are not read yet, so that a mistake in the other arguments shows at once."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._file = args, open_model(args.model)
        self.config, self.tokenizer = Config.from_file(self._file), Tokenizer.from_file(self._file)
        self._adapter = None
        if args.lora is not None:
            self._adapter = read_adapter(
                args.lora, self.config.architecture, targets_among(self.config, self._file.tensors)
            )
        vectors = [(path, 1.0) for path in args.control_vector] + args.control_vector_scaled
        self._hooks = [read_control_vector(path, self.config, strength) for path, strength in vectors]

    def load(self) -> Model:
        activations = self._args.activations or ("int8" if jax.default_backend() == "cpu" else "f32")
        model = read_model(self._file, self.config, activations)
        say(f"kernel: {tljax.kernel_name()}, {activations} activations")
        return functools.reduce(Model.with_hooks, self._hooks, model.with_adapter(self._adapter))
