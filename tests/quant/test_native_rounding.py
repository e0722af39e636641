"""The quantizer's native loops beside their NumPy forms, for rows that do not fill the lanes."""

import numpy as np
import pytest

from tljax.native import library, rounding
from tljax.quant.formats import IQ4_LEVELS
from tljax.quant.grids import grid
from tljax.quant.quantizer import points, trials

pytestmark = pytest.mark.skipif(not library.available(), reason="needs the native library")
ROWS = 19


@pytest.mark.parametrize("levels", [range(-8, 8), IQ4_LEVELS])
@pytest.mark.parametrize("feeds_back", [False, True])
def test_the_best_line(levels, feeds_back):
    random = np.random.default_rng(0)
    x, minimums = random.standard_normal((32, ROWS), np.float32), random.random((5, ROWS), np.float32)
    scales = np.float32(random.uniform(1, 3, (5, ROWS)) / levels[0])
    factor = np.diag(random.uniform(1, 2, 32)) + feeds_back * np.tril(random.normal(0, 0.1, (32, 32)), -1)
    cost = trials.GroupCost(np.float32(factor))
    arguments = x, scales, minimums, cost.carry, cost.weights, levels
    for got, expected in zip(rounding.best_line(*arguments), trials._best_line(*arguments), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_XXS"])
@pytest.mark.parametrize("count", [1, rounding.SCALES])
def test_the_best_point(name, count):
    random, own = np.random.default_rng(0), np.float32(grid(name)) / 20
    pulls, scales = (
        4 * random.random((own.shape[1], ROWS), np.float32),
        random.random((count, ROWS), np.float32),
    )
    arguments = own, np.square(own).sum(1), pulls, np.arange(ROWS) % 3 * (np.arange(ROWS) < 8) == 1, scales
    (costs, index), expected = rounding.best_point(*arguments), points._best_point(*arguments)
    np.testing.assert_allclose(costs, expected[0], atol=1e-4)
    assert count > 1 or index.tolist() == expected[1].tolist()


def test_sizes_that_the_loops_do_not_take_are_refused():
    x = np.zeros((64, 1), np.float32)
    with pytest.raises(ValueError, match="does not take arrays of these sizes"):
        rounding.best_line(x, x[:1], x[:1], None, x[:, 0], range(4))
