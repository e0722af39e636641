"""Measure how far a model's predictions are from a reference's, as llama-perplexity's KL does."""

import argparse

from tljax._extras import require
from tljax.cli.shared import OpenedModel, add_model_options, add_text_options
from tljax.llm.data.sources import read_text
from tljax.llm.evaluation.text import Comparison, cut_windows, window_scores
from tljax.llm.files import open_model
from tljax.llm.files.loading import read_config, read_model

LEADING_ARGUMENT = "reference", "the model to compare with, usually the unquantized one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_options(parser)
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    text, opened = read_text(args.file, args.encoding), OpenedModel(args, predicts=True)
    config = read_config(file := open_model(args.reference))
    if file.metadata.get("tokenizer.ggml.tokens") != opened.file.metadata.get("tokenizer.ggml.tokens"):
        raise ValueError(f"{args.reference} and {args.model} have different vocabularies")
    shorter = min(config, opened.config, key=lambda own: own.context_length)
    windows = cut_windows(shorter, opened.tokenizer, text, args.context, args.chunks)
    model = opened.load(file)
    scores = window_scores(read_model(file, config, model.activations, model.mesh), model, windows)
    with require("tqdm").tqdm(scores, total=len(windows), unit="window", leave=False) as shown:
        comparison = Comparison.of(shown)
    print_comparison(comparison, "tokens")


def print_comparison(found: Comparison, tokens: str) -> None:
    print(f"{tokens}: {found.tokens}")
    print(f"top-1 agreement: {found.top1:.4f}")
    print(
        f"KL median: {found.kl_median:.6f}, 99th percentile: {found.kl_99:.6f}, largest: {found.kl_max:.6f}"
    )
    print(f"standard error of the mean: {found.kl_error:.6f}")
    print(f"mean KL: {found.kl:.6f}")
