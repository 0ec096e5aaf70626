"""Works out which item of an old list each item of a new list comes from, in linear time.

A shortest edit script, as `difflib` or Myers's algorithm seeks, takes quadratic time when the edits are many. Here each
difference is only skipped, up to the nearest place where the two lists agree again.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

# How many items in a row must agree, in each pass. Long runs come first, as items that repeat agree by chance.
_RUN_LENGTHS = (32, 4, 1)
# A smaller item is as short to write again as to move.
_MOVED_BYTES_MIN = 32

_Numbers = tuple[int, ...]  # A list, in which equal items have the same number.
_Gap = tuple[range, range]  # Indexes of the old list, and those that take their place in the new.


@dataclass(slots=True)
class Alignment:
    """How two lists differ. Every item that is not named here is in both, in the same order."""

    removed: list[int] = field(default_factory=list)  # Indexes in the old list, rising.
    added: list[int] = field(default_factory=list)  # Indexes in the new list, rising.
    # Pairs of an old index and a new one, by the new.
    moved: list[tuple[int, int]] = field(default_factory=list)
    edited: list[tuple[int, int]] = field(default_factory=list)

    def moves(self) -> Iterator[tuple[int, int]]:
        """Yield each move's index before and after it, for a list that has had its removals and not its additions."""
        olds = sorted(old for old, _ in self.moved)
        # An item's slot is how many items that stay are before it. In one slot, arrivals go before items yet to leave.
        origins = [old - bisect_left(self.removed, old) - rank for rank, old in enumerate(olds)]
        targets = [new - bisect_left(self.added, new) - done for done, (_, new) in enumerate(self.moved)]
        unmoved = _Remaining(len(olds))
        for done, (old, _) in enumerate(self.moved):
            rank = bisect_left(olds, old)
            unmoved.remove(rank)
            origin, target = origins[rank], targets[done]
            before = origin + bisect_right(targets, origin, hi=done) + unmoved.count_below(rank)
            after = target + done + unmoved.count_below(bisect_left(origins, target))
            if before != after:
                yield before, after


def align(old: list[bytes], new: list[bytes]) -> Alignment:
    """Align two lists of serialised items."""
    numbers: dict[bytes, int] = defaultdict(count().__next__)
    old_numbers, new_numbers = (tuple(map(numbers.__getitem__, each)) for each in (old, new))
    gaps = [(range(len(old)), range(len(new)))]
    for length in _RUN_LENGTHS:
        gaps = [part for gap in gaps for part in _split(old_numbers, new_numbers, *gap, length)]

    movable: dict[bytes, deque[int]] = defaultdict(deque)
    for index in (index for olds, _ in gaps for index in olds if len(old[index]) >= _MOVED_BYTES_MIN):
        movable[old[index]].append(index)
    sources = {index: found.popleft() for _, news in gaps for index in news if (found := movable.get(new[index]))}

    alignment, moved_away = Alignment(moved=[(source, index) for index, source in sources.items()]), {*sources.values()}
    for olds, news in gaps:
        gone, come = [each for each in olds if each not in moved_away], [each for each in news if each not in sources]
        alignment.edited += zip(gone, come, strict=False)
        alignment.removed += gone[len(come) :]
        alignment.added += come[len(gone) :]
    return alignment


def _split(old: _Numbers, new: _Numbers, olds: range, news: range, length: int) -> Iterator[_Gap]:
    """Yield what is left of a gap without the equal items at its ends, and its runs of `length` or more."""
    while True:
        equal = _equal_items(old, new, olds, news)
        olds, news = olds[equal:], news[equal:]
        if (skipped := _nearest_run(old, new, olds, news, length)) is None:
            break
        yield olds[: skipped[0]], news[: skipped[1]]
        olds, news = olds[skipped[0] :], news[skipped[1] :]
    equal = _equal_items(old, new, olds[::-1], news[::-1])
    if equal < max(len(olds), len(news)):
        yield olds[: len(olds) - equal], news[: len(news) - equal]


def _equal_items(old: _Numbers, new: _Numbers, olds: range, news: range) -> int:
    for equal, (old_index, new_index) in enumerate(zip(olds, news, strict=False)):
        if old[old_index] != new[new_index]:
            return equal
    return min(len(olds), len(news))


def _nearest_run(old: _Numbers, new: _Numbers, olds: range, news: range, length: int) -> tuple[int, int] | None:
    """Return how many items of each list come before the nearest run that both have. It reads no further than that."""
    if min(len(olds), len(news)) < length:
        return None
    old_runs: dict[_Numbers, int] = {}
    new_runs: dict[_Numbers, int] = {}
    for skipped in range(max(len(olds), len(news)) - length + 1):
        old_start, new_start = olds.start + skipped, news.start + skipped
        old_run = old[old_start : min(old_start + length, olds.stop)]
        new_run = new[new_start : min(new_start + length, news.stop)]
        if old_run == new_run:
            return skipped, skipped
        # A run that the gap's end cuts short matches nothing, as the other list's runs are all whole.
        if old_run in new_runs:
            return skipped, new_runs[old_run]
        if new_run in old_runs:
            return old_runs[new_run], skipped
        old_runs.setdefault(old_run, skipped)
        new_runs.setdefault(new_run, skipped)
    return None


class _Remaining:
    """Counts what is left of `range(size)` below a number, in logarithmic time. This is a Fenwick tree."""

    def __init__(self, size: int) -> None:
        self._counts = [node & -node for node in range(size + 1)]

    def remove(self, number: int) -> None:
        node = number + 1
        while node < len(self._counts):
            self._counts[node] -= 1
            node += node & -node

    def count_below(self, number: int) -> int:
        total = 0
        while number:
            total += self._counts[number]
            number -= number & -number
        return total
