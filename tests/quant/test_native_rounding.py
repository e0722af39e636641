"""The quantizer's native loops beside their NumPy forms, for rows that do not fill the lanes."""

import numpy as np
import pytest

from tljax.native import library, rounding
from tljax.quant.formats import IQ4_LEVELS
from tljax.quant.quantizer import points, trials
from tljax.quant.quantizer.schemes import SCHEMES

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


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_the_best_points(name):
    random, scheme = np.random.default_rng(0), SCHEMES[name]
    x = random.standard_normal((size := scheme.group_size, ROWS), np.float32)
    factor = np.float32(
        np.diag(random.lognormal(0, 0.5, size)) + np.tril(random.normal(0, 0.03, (size, size)), -1)
    )
    likely = points._likely_scales(x, scheme)
    unit = likely / np.float32(random.uniform(8, 31, ROWS))
    scale, levels = rounding.best_points(x, factor, unit, likely, scheme.halves, scheme.has_parity)
    np.testing.assert_array_equal(levels, points._best_points(x, factor, scale, scheme))

    best = points._best_scale(x, factor, unit, scheme)
    errors = x - scale * levels, x - best * points._best_points(x, factor, best, scheme)
    assert np.square(factor @ errors[0]).sum() < 1.03 * np.square(factor @ errors[1]).sum()


def test_sizes_that_the_loops_do_not_take_are_refused():
    x = np.zeros((64, 1), np.float32)
    with pytest.raises(ValueError, match="does not take arrays of these sizes"):
        rounding.best_line(x, x[:1], x[:1], None, x[:, 0], range(4))
    with pytest.raises(ValueError, match="does not take arrays of these sizes"):
        rounding.best_points(x, np.eye(64), x[0], x[0], SCHEMES["IQ2_S"].halves, False)
