"""Show a model's architecture, type mix and memory needs."""

import argparse

from tljax.llm.files import open_model
from tljax.llm.files.summary import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes only the model."""


def run(args: argparse.Namespace) -> None:
    print(describe(open_model(args.model)))
