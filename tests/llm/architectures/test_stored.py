"""Each architecture against stored logits from transformers, and through the cache."""

import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import STORED_PART, TOKENS, stored, write_stored
from tests.llm.architectures.variants import ROWS
from tljax import llm
from tljax.llm.decoding import Decoder
from tljax.llm.families import FAMILIES
from tljax.llm.files import open_model
from tljax.llm.files.summary import describe


def test_every_architecture_has_variants():
    """The encoders predict no tokens, and have their tests in tests/llm/embedding."""
    assert {name.split()[0] for name in ROWS} == FAMILIES.keys() - {"bert", "nomic-bert", "gemma-embedding"}


@pytest.mark.parametrize("name", ROWS)
def test_whole_and_cached_logits_equal_those_of_transformers(tmp_path, name):
    model, _ = llm.load(write_stored(tmp_path, name))

    @jax.jit
    def both(model):
        pieces = TOKENS.reshape(3, 50)
        cached = jax.lax.scan(
            lambda cache, piece: model.extend(piece, cache)[::-1], model.init_cache(150), pieces
        )[1]
        return model(TOKENS), cached.reshape(150, -1)

    for logits in both(model):
        np.testing.assert_allclose(np.asarray(logits)[STORED_PART], stored(name)["logits"], atol=2e-4)
    assert f"architecture  {name.split()[0]}\n" in describe(open_model(tmp_path))


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen35moe", pytest.param("gemma4", marks=pytest.mark.slow)]
)
def test_int8_logits_do_not_depend_on_the_batch(tmp_path, architecture):
    name = next(name for name in ROWS if name.split()[0] == architecture)
    llm.quantize_file(write_stored(tmp_path / "folder", name), tmp_path / "model.gguf", "Q8_0")
    model, _ = llm.load(tmp_path / "model.gguf", "int8")

    def logits(rows):
        decoder = Decoder(model, rows)
        decoder.prefill([TOKENS[row : 70 - row % 7].tolist() for row in range(rows)][::-1])
        return [decoder.step([token] * rows)[-1] for token in TOKENS[:3]]

    np.testing.assert_array_equal(logits(1), logits(70))
