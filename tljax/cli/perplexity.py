"""Measure perplexity on a text, as llama-perplexity does."""

import argparse

from tljax._extras import require
from tljax.cli.shared import OpenedModel, add_model_options, add_text_options
from tljax.llm.data.sources import read_text
from tljax.llm.evaluation.text import cut_windows, running_perplexity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_options(parser)
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    text, opened = read_text(args.file, args.encoding), OpenedModel(args, predicts=True)
    windows = cut_windows(opened.config, opened.tokenizer, text, args.context, args.chunks)
    model = opened.load()
    with require("tqdm").tqdm(total=len(windows), unit="window", leave=False) as bar:
        for figure in running_perplexity(model, windows):
            bar.set_postfix_str(f"perplexity {figure:.4f}", refresh=False)
            bar.update()
    print(f"perplexity: {figure:.4f}")
