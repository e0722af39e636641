"""A Cholesky factor, worked with panel by panel.

SciPy has these routines, but brings a second BLAS whose waiting threads halve the speed of NumPy's. NumPy's
own factorisation makes three copies in double precision.
"""

import numpy as np

from tljax.quant.quantizer.threads import product

# It is a whole number of blocks in every format.
PANEL = 256


class Factor:
    """The lower triangular L for which L.T @ L is `matrix`, whose memory it takes over.

    `inverses` holds that of each square on the diagonal, by its first row.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self.lower, self.inverses = matrix, {}
        self._panels = [(first, min(first + PANEL, len(matrix))) for first in range(0, len(matrix), PANEL)]
        for first, end in reversed(self._panels):
            rows = matrix[first:end, :end] - product(matrix[end:, first:end].T, matrix[end:, :end])
            square = np.linalg.cholesky(rows[::-1, first:][:, ::-1]).T[::-1, ::-1]
            self.inverses[first] = inverse = _inverse(square)
            matrix[first:end] = 0
            matrix[first:end, :first], matrix[first:end, first:end] = (
                product(inverse.T, rows[:, :first]),
                square,
            )

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """`inverse(matrix) @ columns`, in place."""
        for first, end in reversed(self._panels):
            own = slice(first, end)
            columns[own] = self.inverses[first].T @ (columns[own] - self.lower[end:, own].T @ columns[end:])
        for first, end in self._panels:
            own = slice(first, end)
            columns[own] = self.inverses[first] @ (columns[own] - self.lower[own, :first] @ columns[:first])
        return columns

    def squared_norms(self, columns: np.ndarray) -> np.ndarray:
        """`column @ matrix @ column` for each."""
        parts = (self.lower[first:end, :end] @ columns[:end] for first, end in self._panels)
        return np.sum([np.einsum("kr,kr->r", part, part) for part in parts], 0)


def _inverse(lower: np.ndarray) -> np.ndarray:
    """By halves, which takes an eighth of the work of a general inverse."""
    if (half := len(lower) // 2) < 32:
        return np.linalg.inv(lower)
    result = np.zeros(lower.shape, lower.dtype)
    result[:half, :half], result[half:, half:] = _inverse(lower[:half, :half]), _inverse(lower[half:, half:])
    result[half:, :half] = (
        -result[half:, half:] @ np.ascontiguousarray(lower[half:, :half]) @ result[:half, :half]
    )
    return result
