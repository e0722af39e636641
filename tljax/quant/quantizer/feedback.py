"""Rounding that minimises the error of a matrix's outputs, rather than of its weights.

Columns are rounded in turn, and each makes up for the errors before it (GPTQ, Frantar et al. 2022). Blocks
and groups stay together, so that a scale is chosen for the values that are really rounded.
"""

import numpy as np

from tljax._extras import require
from tljax.quant.formats import lookup
from tljax.quant.quantizer.lines import nearest_code, nonzero
from tljax.quant.quantizer.packing import Blocks, write_fields
from tljax.quant.quantizer.schemes import SCHEMES
from tljax.quant.quantizer.screening import screen
from tljax.quant.quantizer.search import unit_of
from tljax.quant.quantizer.trials import GroupCost, Rounded, Units, round_group

# Columns that take up all earlier errors in one matmul. It is a whole number of blocks in every format.
_PANEL = 256


class Fitter:
    """Encodes rows so that `error @ hessian @ error` is small.

    `hessian` is positive definite [k, k], or its diagonal [k]. The first raises LinAlgError if it is not.
    """

    def __init__(self, hessian: np.ndarray, type: str) -> None:
        self._format, self._scheme = lookup(type), SCHEMES[type]
        diagonal, size = hessian if hessian.ndim == 1 else hessian.diagonal(), self._scheme.group_size
        self._order = _falling_order(diagonal, self._format.block_size, size)
        self._scale = np.float32(1 / diagonal.mean())
        if hessian.ndim == 1:
            self._factor = np.sqrt(diagonal[self._order] * self._scale)
            corners = [np.diag(part) for part in self._factor.reshape(-1, size)]
        else:
            self._factor = _lower_factor(hessian, self._order, self._scale)
            corners = [self._factor[i : i + size, i : i + size].copy() for i in range(0, len(diagonal), size)]
        self._costs = list(map(GroupCost, corners))

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """`rows @ inverse(hessian)`, for a whole Hessian."""
        solved = (rows.T[self._order] * self._scale).T
        for transposed in (True, False):
            solved = require("scipy.linalg").blas.strsm(
                1.0, self._factor.T, solved, side=1, trans_a=transposed, overwrite_b=True
            )
        return solved.T[np.argsort(self._order)].T

    def cost(self, errors: np.ndarray) -> np.ndarray:
        """Of each row, in proportion."""
        columns = errors.T[self._order]
        if self._factor.ndim == 1:
            return np.square(self._factor) @ np.square(columns)
        whitened = require("scipy.linalg").blas.strmm(
            1.0, self._factor.T, columns.T, side=1, overwrite_b=True
        )
        return np.einsum("rk,rk->r", whitened, whitened)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """The bytes [n, bytes a row] of float32 `rows` [n, k]."""
        n, k = rows.shape
        # It holds the errors of the columns that are done, and the weights of those to come.
        columns = rows.T[self._order]
        out = np.empty((k // self._format.block_size, n, self._format.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            for first in range(0, k, _PANEL):
                panel = slice(first, first + _PANEL)
                aims, inverse = columns[panel].copy(), None
                if self._factor.ndim == 2:
                    inverse = np.linalg.inv(self._factor[panel, panel])
                    aims += inverse @ (self._factor[panel, :first] @ columns[:first])
                columns[panel] -= self._round_panel(first, aims, inverse, out)
        return out.swapaxes(0, 1).reshape(n, -1)

    def _round_panel(
        self, first: int, aims: np.ndarray, inverse: np.ndarray | None, out: np.ndarray
    ) -> np.ndarray:
        """Write the panel's blocks, and turn `aims` into the values that they hold."""
        block, size = self._format.block_size, self._scheme.group_size
        for start in range(0, len(aims), block):
            units, groups = self._units(aims[start : start + block]), []
            for at in range(start, start + block, size):
                own, later, cost = (
                    slice(at, at + size),
                    slice(at + size, None),
                    self._costs[(first + at) // size],
                )
                groups.append(found := round_group(aims[own], cost, self._scheme, units))
                stored = found.scale * found.levels - found.minimum
                if inverse is not None:
                    aims[later] -= (inverse[later, own] @ cost.factor) @ (aims[own] - stored)
                aims[own] = stored
            self._pack(self._order[first + start :][:block], groups, units, out)
        return aims

    def _units(self, aims: np.ndarray) -> Units | None:
        if (allowed := self._scheme.multipliers) is None:
            return None
        line = screen(aims.reshape(-1, self._scheme.group_size, aims.shape[1]), self._scheme)
        values = line.scale, 0 * line.scale if line.offset is None else -line.offset
        return Units(*(unit_of(own, allowed)[0, 0].astype(np.float32) for own in values))

    def _pack(self, columns: np.ndarray, groups: list[Rounded], units: Units | None, out: np.ndarray) -> None:
        """Write one block of each row, with its columns back in the file's order."""
        scales, minimums, levels = (np.vstack(field) for field in zip(*groups, strict=True))
        units, places = (
            units or Units(scales[0], minimums[0]),
            np.argsort(columns[:: self._scheme.group_size]),
        )
        blocks = Blocks(
            nearest_code(levels[np.argsort(columns)], self._scheme.levels),
            units.scale[None].astype(np.float16),
            units.minimum[None].astype(np.float16),
            np.rint(scales[places] / nonzero(units.scale)).astype(np.int8),
            np.rint(minimums[places] / nonzero(units.minimum)).astype(np.int8),
        )
        write_fields(self._scheme.pack(blocks), out[columns[0] // len(columns)])


def conditional_weights(hessian: np.ndarray) -> np.ndarray:
    """About what each column's squared error costs, once later columns have made up for it."""
    order = np.argsort(-hessian.diagonal(), kind="stable")
    try:
        return np.square(_lower_factor(hessian, order, np.float32(1)).diagonal())[np.argsort(order)]
    except np.linalg.LinAlgError:
        return hessian.diagonal()


def _lower_factor(hessian: np.ndarray, order: np.ndarray, scale: np.float32) -> np.ndarray:
    """The lower triangular L for which L.T @ L is the reordered matrix times `scale`."""
    backwards = hessian.take(order[::-1], 0).take(order[::-1], 1)
    backwards *= scale
    factor = require("scipy.linalg").cholesky(backwards.T, lower=True, overwrite_a=True, check_finite=False)
    return np.ascontiguousarray(factor.T[::-1, ::-1])


def _falling_order(diagonal: np.ndarray, block: int, group: int) -> np.ndarray:
    """Heavy columns go first, while many others are left to make up for them."""
    order = np.arange(len(diagonal)).reshape(-1, block // group, group)
    for axis in (2, 1, 0):
        weights = diagonal[order].sum(tuple(range(axis + 1, 3)), keepdims=True)
        order = np.take_along_axis(order, np.argsort(-weights, axis, kind="stable"), axis)
    return order.ravel()
