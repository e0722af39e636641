"""What the commands that run a model have in common."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax

import tljax
from tljax.cli.cluster import add_device_options, join_cluster
from tljax.llm import Model, Tokenizer
from tljax.llm.devices import decoding_mesh, described, make_mesh, parse_mesh
from tljax.llm.files import ModelFile, open_model
from tljax.llm.files.adapter import read_adapter
from tljax.llm.files.control_vector import read_control_vector
from tljax.llm.files.loading import read_config, read_model
from tljax.llm.lora.options import Options
from tljax.llm.model.config import targets_among
from tljax.llm.model.shards import copied
from tljax.ops.precision import MODES, fastest_activations

_QUANTIZING = {"type", "size", "imatrix", "calibrate", "calibration_tokens"}
_ARGUMENTS = (
    {field.name for field in fields(Options)}
    | {"resume", "overwrite", "system", "columns", "encoding", "max_length", "mesh", "pooling", "prefix"}
    | _QUANTIZING
)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def with_flags(message: str) -> str:
    """The library names its arguments as in `max_length`."""
    return re.sub(
        r"`(\w+)`", lambda m: "--" + m[1].replace("_", "-") if m[1] in _ARGUMENTS else m[0], message
    )


def expanded(text: str) -> Path:
    return Path(text).expanduser()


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


def _files(text: str) -> list[str]:
    """As in llama.cpp, commas part several, unless a file has that very name."""
    return [text] if expanded(text).exists() else text.split(",")


def columns_of(text: str) -> dict[str, str]:
    """A comma starts the next field only if an = follows it, so that a column's name may hold one."""
    items = [item.partition("=") for item in re.split(r",(?=[^,=]*=)", text)]
    columns = {field.strip(): name.strip() for field, sign, name in items if sign and field.strip()}
    if len(columns) < len(items):
        raise argparse.ArgumentTypeError("give each field once, as in prompt=question,completion=answer")
    return columns


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data", type=expanded, metavar="DATA", help="JSON Lines, JSON, CSV, TSV, .xlsx, Parquet or plain text"
    )
    _add_columns(parser)
    add_encoding(parser)


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", help="of a text file that is not UTF-8 and has no BOM, such as cp1252"
    )


def _add_columns(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--columns",
        type=columns_of,
        metavar="prompt=NAME,completion=NAME",
        help="the data's names for fields; NAME= leaves a column out",
    )


def add_calibration_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        default=False,
        type=expanded,
        metavar="DATA",
        help="fit the weights to the model's outputs, on a text or records, or on text that it writes",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=int,
        metavar="N",
        help="the most tokens to fit on (8,192, or 16,384 to 32,768 below 4.25 bits a weight)",
    )
    _add_columns(parser)
    add_encoding(parser)


def calibration_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("calibrate", "calibration_tokens", "columns", "encoding")}


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", required=True, metavar="TEXT", help="the text file to score")
    add_encoding(parser)
    parser.add_argument("-c", "--context", type=int, default=512, help="tokens in a window (%(default)s)")
    parser.add_argument("--chunks", type=at_least(1), metavar="N", help="score only the first N windows")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora",
        action="extend",
        default=[],
        type=_files,
        metavar="FILE",
        help="an adapter to apply, as a GGUF file or a PEFT folder; several add up",
    )
    parser.add_argument(
        "--lora-scaled",
        action="extend",
        default=[],
        type=_scaled_files,
        metavar="FILE:STRENGTH",
        help="the same, at another strength than 1",
    )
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
    parser.add_argument(
        "--activations",
        choices=tuple(MODES),
        help="the precision of matmuls (default: int8 on a CPU, elsewhere bf16, or f16 on a GPU without it)",
    )
    add_device_options(parser)


class OpenedModel:
    """A model whose weights are not read yet, so that a mistake in the other arguments shows at once."""

    def __init__(self, args: argparse.Namespace, predicts: bool = False) -> None:
        """With `predicts`, the command needs the model's next tokens."""
        join_cluster(args)
        self._mesh = make_mesh(parse_mesh(args.mesh), jax.devices()) if args.mesh else None
        self._args, self.file = args, open_model(args.model)
        self.config, self.tokenizer = read_config(self.file), Tokenizer.from_file(self.file)
        if predicts and not self.config.causal:
            kind = self.config.architecture
            raise ValueError(f"{kind} is an encoder, which predicts no tokens: use tljax embed")
        targets, self._adapters = targets_among(self.config, self.file.tensors), []
        adapters = [(path, 1.0) for path in args.lora] + args.lora_scaled
        for path, strength in adapters:
            if not math.isfinite(strength):
                raise ValueError(f"the strength of {path} must be finite, got {strength}")
            updates = read_adapter(path, self.config, targets, self.file.tensors).items()
            self._adapters.append({name: replace(own, scale=own.scale * strength) for name, own in updates})
        vectors = [(path, 1.0) for path in args.control_vector] + args.control_vector_scaled
        self._hooks = [read_control_vector(path, self.config, strength) for path, strength in vectors]
        self.inputs = [self.file.path, *(expanded(path) for path, _ in adapters + vectors)]

    def load(self, *beside: ModelFile) -> Model:
        """`beside` are other models, which the caller will load on the same mesh."""
        activations, devices = self._args.activations or fastest_activations(), jax.devices()
        mesh = self._mesh if self._args.mesh else decoding_mesh([self.file, *beside], devices)
        model = read_model(self.file, self.config, activations, mesh)
        if not jax.process_index():
            say(f"kernel: {tljax.kernel_name()}, {activations} activations, {described(mesh, devices)}")
        adapters = copied(self._adapters, mesh) if mesh else jax.device_put(self._adapters)
        model = functools.reduce(Model.with_adapter, adapters, model)
        return functools.reduce(Model.with_hooks, self._hooks, model)
