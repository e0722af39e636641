"""The merge loop that BPE and SentencePiece share."""

import heapq
from collections.abc import Callable


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """From single characters, join the neighbours of lowest rank, leftmost first, while any have a rank.

    A heap keeps this O(n log n), which matters for a long run without spaces.
    """
    symbols = list(text)
    end = len(symbols)
    # A symbol stays at the index of its first character, so the next one is at index + its length.
    previous = list(range(-1, end))
    candidates: list[tuple[float, int, str, str]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < end and (order := rank(symbols[left], symbols[right])) is not None:
            heapq.heappush(candidates, (order, left, symbols[left], symbols[right]))

    for index in range(end - 1):
        offer(index, index + 1)
    while candidates:
        _, left, first, second = heapq.heappop(candidates)
        right = left + len(first)
        if symbols[left] == first and symbols[right] == second:
            symbols[left], symbols[right] = first + second, ""
            following = right + len(second)
            previous[following] = left
            offer(previous[left], left)
            offer(left, following)
    return [symbol for symbol in symbols if symbol]
