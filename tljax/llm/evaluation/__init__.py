"""Figures for a model: on records, on pairs of a context and its continuation, and on a text."""

from tljax.llm.evaluation.likelihood import loglikelihood
from tljax.llm.evaluation.records import evaluate
from tljax.llm.evaluation.text import Comparison, compare, compare_states, perplexity

__all__ = ["Comparison", "compare", "compare_states", "evaluate", "loglikelihood", "perplexity"]
