"""Measure perplexity on a text, as llama-perplexity does."""

import argparse

from tljax._extras import require
from tljax.cli.shared import OpenedModel, add_model_options, at_least
from tljax.llm.data.text_file import read_text
from tljax.llm.evaluation import cut_windows, running_perplexity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", required=True, metavar="TEXT", help="the text file to score")
    parser.add_argument("-c", "--context", type=int, default=512, help="tokens in a window (%(default)s)")
    parser.add_argument("--chunks", type=at_least(1), metavar="N", help="score only the first N windows")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    text, opened = read_text(args.file), OpenedModel(args)
    windows = cut_windows(opened.config, opened.tokenizer, text, args.context, args.chunks)
    model = opened.load()
    with require("tqdm").tqdm(total=len(windows), unit="window", leave=False) as bar:
        for figure in running_perplexity(model, windows):
            bar.set_postfix_str(f"perplexity {figure:.4f}", refresh=False)
            bar.update()
    print(f"perplexity: {figure:.4f}")
