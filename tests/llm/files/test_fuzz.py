"""A few hundred of the mutants that fuzz.py makes."""

import collections

import pytest

from tests.llm.files import fuzz

# Seeds that once found a fault, beyond those that always run.
FOUND = {"gguf": [635], "safetensors": [3570], "sentencepiece": [], "tokenizer.json": [586, 895]}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.reference] * (name == "sentencepiece")) for name in fuzz.READERS],
)
def test_a_mutant_is_refused_or_read_rightly(tmp_path, name):
    reader = fuzz.READERS[name](tmp_path)
    counts = collections.Counter(fuzz.outcome(reader, seed) for seed in [*range(300), *FOUND[name]])
    assert counts["refused"] and counts["agreed"]
