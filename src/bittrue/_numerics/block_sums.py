"""Sums over blocks of consecutive batches, for a bootstrap whose memory does not grow with the samples."""

import numpy as np

from bittrue._support.arrays import Array

_MOST_BLOCKS = 512  # beyond these, neighbouring blocks are merged


class BlockSums:
    def __init__(self, block_size: int = 1) -> None:
        self._blocks: list[Array] = []
        self._block_size = block_size
        self.count = 0  # of the tallies added

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, tally: Array) -> None:
        if self.count % self._block_size == 0 and len(self._blocks) == _MOST_BLOCKS:
            self._blocks = [*map(np.add, self._blocks[::2], self._blocks[1::2])]
            self._block_size *= 2
        if self.count % self._block_size == 0:
            self._blocks.append(np.zeros_like(tally))
        self._blocks[-1] += tally
        self.count += 1

    @property
    def blocks(self) -> Array:
        """[block, ...]"""
        return np.array(self._blocks)

    @property
    def total(self) -> Array:
        return np.asarray(np.sum(self._blocks, axis=0))
