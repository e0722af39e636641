"""The quantizer's threads, which sleep while they wait. BLAS's own spin, and crawl on a busy machine."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 16  # more would mostly wait for the interpreter lock
_LEAST_PRODUCT = 1 << 24  # multiplications that are worth a thread
_own = threading.local()


def count() -> int:
    """How many threads `each` has. Inside one of them, that is the only one."""
    if getattr(_own, "is_worker", False):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    items = list(items)
    if (threads := min(count(), len(items))) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads, initializer=setattr, initargs=(_own, "is_worker", True)) as pool:
        return list(pool.map(function, items))


def shares(length: int, least: int, most: int) -> list[slice]:
    """Equal parts of a range, as many for each thread, of at most `most` and if possible `least`."""
    threads = max(min(count(), length // max(least, 1)), 1)
    parts = min(threads * -(-length // (threads * max(most, 1))), length)
    return [
        slice(*ends) for ends in itertools.pairwise(length * i // max(parts, 1) for i in range(parts + 1))
    ]


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, with the result's longer side shared out."""
    out = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    left, right, result = (a, b, out) if len(a) >= b.shape[1] else (b.T, a.T, out.T)
    parts = shares(len(left), _LEAST_PRODUCT // max(right.size, 1), len(left))
    each(lambda rows: np.matmul(left[rows], right, out=result[rows]), parts)
    return out


def gram(pieces: Iterable[np.ndarray], k: int) -> np.ndarray:
    """`x.T @ x` for the float32 x [rows, k] that `pieces` make up. Only one triangle is computed."""
    out = np.zeros((k, k), np.float32)
    squares = list(itertools.combinations_with_replacement(shares(k, 128, 1024), 2))

    def add(x: np.ndarray, square: tuple[slice, slice]) -> None:
        with np.errstate(all="ignore"):
            out[square] += x[:, square[0]].T @ x[:, square[1]]

    def mirror(square: tuple[slice, slice]) -> None:
        out[square[::-1]] = out[square].T

    for piece in pieces:
        each(functools.partial(add, piece), squares)
    each(mirror, [square for square in squares if square[0] != square[1]])
    return out
