"""Rounding that minimises the error of a matrix's outputs, rather than of its weights.

Columns are rounded in turn, and each makes up for the errors before it (GPTQ, Frantar et al. 2022). Blocks
and groups stay together, so that a scale is chosen for the values that are really rounded.
"""

from typing import Any

import numpy as np

from tljax.quant.formats import lookup
from tljax.quant.quantizer import points, trials
from tljax.quant.quantizer.factor import PANEL, Factor
from tljax.quant.quantizer.lines import nonzero
from tljax.quant.quantizer.packing import Blocks, write_fields
from tljax.quant.quantizer.schemes import SCHEMES, GridScheme
from tljax.quant.quantizer.screening import screen
from tljax.quant.quantizer.search import unit_of
from tljax.quant.quantizer.trials import GroupCost, Rounded, Units


class Fitter:
    """Encodes rows so that `error @ hessian @ error` is small.

    `hessian` is positive definite [k, k], or its diagonal [k]. The first raises LinAlgError if it is not.
    """

    def __init__(self, hessian: np.ndarray, type: str) -> None:
        self._format, self._scheme = lookup(type), SCHEMES[type]
        diagonal, size = hessian if hessian.ndim == 1 else hessian.diagonal(), self._scheme.group_size
        self._order = _falling_order(diagonal, self._format.block_size, size, self._scheme.run)
        self._round: Any = (points if isinstance(self._scheme, GridScheme) else trials).round_group
        self._scale = np.float32(1 / diagonal.mean())
        self._diagonal = diagonal[self._order] * self._scale
        self._factor = None if hessian.ndim == 1 else Factor(_reordered(hessian, self._order, self._scale))
        groups = [slice(first, first + size) for first in range(0, len(diagonal), size)]
        self._costs = [
            GroupCost(
                self._factor.lower[own, own].copy() if self._factor else np.diag(self._diagonal[own] ** 0.5)
            )
            for own in groups
        ]

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """`rows @ inverse(hessian)`."""
        columns = rows.T[self._order] * self._scale
        solved = self._factor.solve(columns) if self._factor else columns / self._diagonal[:, None]
        return solved[np.argsort(self._order)].T

    def cost(self, errors: np.ndarray) -> np.ndarray:
        """Of each row, in proportion."""
        columns = errors.T[self._order]
        return self._factor.squared_norms(columns) if self._factor else self._diagonal @ np.square(columns)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """The bytes [n, bytes a row] of float32 `rows` [n, k]."""
        n, k = rows.shape
        # It holds the errors of the columns that are done, and the weights of those to come.
        columns = rows.T[self._order]
        out = np.empty((k // self._format.block_size, n, self._format.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            for first in range(0, k, PANEL):
                panel = slice(first, first + PANEL)
                aims, inverse = columns[panel].copy(), None
                if self._factor:
                    inverse = self._factor.inverses[first]
                    aims += inverse @ (self._factor.lower[panel, :first] @ columns[:first])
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
                groups.append(found := self._round(aims[own], cost, self._scheme, units))
                stored = found.scale * found.levels - found.minimum
                if inverse is not None:
                    aims[later] -= (inverse[later, own] @ cost.factor) @ (aims[own] - stored)
                aims[own] = stored
            self._pack(self._order[first + start :][:block], groups, units, out)
        return aims

    def _units(self, aims: np.ndarray) -> Units | None:
        groups = aims.reshape(-1, self._scheme.group_size, aims.shape[1])
        if isinstance(self._scheme, GridScheme):
            return points.units_of(groups, self._scheme)
        if (allowed := self._scheme.multipliers) is None:
            return None
        line = screen(groups, self._scheme)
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
            self._scheme.codes(levels[np.argsort(columns)]),
            units.scale[None].astype(np.float32 if self._scheme.has_exponent else np.float16),
            units.minimum[None].astype(np.float16),
            np.rint(scales[places] / nonzero(units.scale)).astype(np.int8),
            np.rint(minimums[places] / nonzero(units.minimum)).astype(np.int8),
        )
        write_fields(self._scheme.pack(blocks), out[columns[0] // len(columns)])


def conditional_weights(hessian: np.ndarray) -> np.ndarray:
    """About what each column's squared error costs, once later columns have made up for it."""
    order = np.argsort(-hessian.diagonal(), kind="stable")
    try:
        factor = Factor(_reordered(hessian, order, np.float32(1)))
    except np.linalg.LinAlgError:
        return hessian.diagonal()
    return np.square(factor.lower.diagonal())[np.argsort(order)]


def _reordered(hessian: np.ndarray, order: np.ndarray, scale: np.float32) -> np.ndarray:
    result = np.empty_like(hessian)
    for first in range(0, len(order), PANEL):
        result[first : first + PANEL] = hessian[order[first : first + PANEL]].take(order, 1) * scale
    return result


def _falling_order(diagonal: np.ndarray, block: int, group: int, run: int) -> np.ndarray:
    """Heavy columns go first, while many others are left to make up for them."""
    order = np.arange(len(diagonal)).reshape(-1, block // group, group // run, run)
    for axis in (2, 1, 0):
        weights = diagonal[order].sum(tuple(range(axis + 1, 4)), keepdims=True)
        order = np.take_along_axis(order, np.argsort(-weights, axis, kind="stable"), axis)
    return order.ravel()
