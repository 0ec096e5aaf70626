"""A list kept in blocks, so that inserting or removing an item shifts one block and not the whole list."""

from itertools import chain

from safepoint.core.state.values import Json

# Shifting this many items takes about a microsecond, and the longest list in a record has a few hundred blocks.
BLOCK_ITEMS = 8192


class BlockList:
    def __init__(self, items: list[Json]) -> None:
        self._blocks = [items[start : start + BLOCK_ITEMS] for start in range(0, len(items), BLOCK_ITEMS)]

    def items(self) -> list[Json]:
        return list(chain.from_iterable(self._blocks))

    def pop(self, index: int) -> Json:
        for block in self._blocks:
            if index < len(block):
                return block.pop(index)
            index -= len(block)
        raise IndexError

    def insert(self, index: int, item: Json) -> None:
        for number, block in enumerate(self._blocks):
            if index <= len(block):
                block.insert(index, item)
                if len(block) > 2 * BLOCK_ITEMS:
                    self._blocks[number : number + 1] = block[:BLOCK_ITEMS], block[BLOCK_ITEMS:]
                return
            index -= len(block)
        raise IndexError
