"""Keys and values in fixed-size blocks, from a pool of bounded memory."""

from collections.abc import Sequence

import torch

BLOCK = 16  # tokens
PADDING_BLOCK = 0  # always zero; pads the block tables of short sequences


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def bytes_per_block(shapes: Sequence[tuple[int, int]], dtype: torch.dtype) -> int:
    return BLOCK * sum(heads * width for heads, width in shapes) * dtype.itemsize


class KVCache:
    """`shapes` has the key heads and the width of a key plus a value, for each attention layer."""

    def __init__(
        self, shapes: Sequence[tuple[int, int]], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.capacity = blocks
        self.device = device
        # Left uninitialised and handed out last-freed first, so that only what is used becomes resident.
        self.layers = [torch.empty(blocks + 1, BLOCK, *shape, dtype=dtype, device=device) for shape in shapes]
        self._free = list(range(blocks, PADDING_BLOCK, -1))
        self._dirty = [PADDING_BLOCK]

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, table: list[int], tokens: int) -> bool:
        """Extends a block table to hold `tokens`, if there is room."""
        needed = blocks_for(tokens) - len(table)
        if needed > self.free:
            return False
        for _ in range(needed):
            table.append(self._free.pop())
            self._dirty.append(table[-1])
        return True

    def release(self, table: list[int]) -> None:
        self._free += reversed(table)
        table.clear()

    def clean(self) -> None:
        """Zeroes newly taken blocks: a mask hides a stale number, but not a stale NaN."""
        if self._dirty:
            blocks = torch.tensor(self._dirty, device=self.device)
            for layer in self.layers:
                layer.index_fill_(0, blocks, 0)
            self._dirty.clear()
