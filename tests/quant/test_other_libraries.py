"""A QTensor in flax's and orbax's files."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import random_weight

pytestmark = pytest.mark.reference


def weights():
    q = random_weight("Q4_K", 20, 256)[0]
    stack = jax.tree.map(lambda data: jnp.stack([data, data[::-1] * 0]), q)
    return {
        "one": q,
        "stack": stack,
        "stack of stacks": jax.tree.map(lambda data: jnp.stack([data] * 3), stack),
    }


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def test_flax_restores_it_and_refuses_another_type_of_the_same_size():
    from flax import serialization

    stored = serialization.to_bytes(weights())
    assert_same(serialization.from_bytes(jax.tree.map(jnp.zeros_like, weights()), stored), weights())
    with pytest.raises(ValueError, match=r"is Q4_K\[20, 256\], but the target is Q4_0"):
        serialization.from_bytes({"one": tl.QTensor.abstract("Q4_0", (20, 256))}, stored)


@pytest.mark.parametrize("imports", ["flax, tljax", "tljax; assert 'flax' not in sys.modules; import flax"])
def test_flax_may_be_imported_first_or_last(imports):
    weight = "tljax.QTensor.from_bytes(bytes(34), 'Q8_0', (1, 32))"
    code = f"import sys, {imports}; assert b'Q8_0' in flax.serialization.to_bytes({weight})"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_orbax_restores_it(tmp_path):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", weights())
        checkpointer.wait_until_finished()
        assert_same(
            checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, weights())), weights()
        )
