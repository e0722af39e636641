"""Write an adapter as a PEFT folder, or a PEFT folder as a GGUF adapter."""

import argparse

from tljax.cli.shared import expanded, say
from tljax.llm.files import open_model
from tljax.llm.files.adapter import read_adapter, write_adapter
from tljax.llm.files.loading import read_config
from tljax.llm.files.outputs import check_output
from tljax.llm.files.peft import write_peft
from tljax.llm.model.config import targets_among


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("adapter", metavar="ADAPTER", help="a GGUF file or a PEFT folder")
    add(
        "-o",
        "--output",
        required=True,
        type=expanded,
        metavar="OUT",
        help="a folder, or a name ending in .gguf",
    )
    add("--overwrite", action="store_true", help="replace a trained adapter")
    add(
        "--multimodal",
        action=argparse.BooleanOptionalAction,
        help="whether transformers loads the model with a vision tower (default: as it is published)",
    )


def run(args: argparse.Namespace) -> None:
    file = open_model(args.model)
    kind = "adapter" if args.output.suffix.lower() == ".gguf" else "peft"
    config = read_config(file)
    targets = targets_among(config, file.tensors)
    adapter = read_adapter(args.adapter, config, targets, file.tensors)
    check_output(args.output, kind, [file.path, args.adapter], args.overwrite)
    if kind == "adapter":
        write_adapter(args.output, adapter, config.architecture)
    else:
        write_peft(args.output, adapter, config, targets, args.multimodal)
    say(f"wrote {args.output}")
