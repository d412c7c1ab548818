"""The nodes of one level, with their samples in compressed sparse row (CSR) layout.

samples  [7 2 9 | 4 0 | 5 1 3 8]
offsets   0       3     5         9      node i has samples[offsets[i]:offsets[i + 1]]
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxgrove._utils.jit import kernel


@dataclass(frozen=True)
class Frontier:
    """The nodes at one depth of the trees under construction."""

    depth: int  # 0 for the roots
    nodes: NDArray[np.int64]  # (n_nodes,): indices into the final `TreeArrays`
    parents: NDArray[np.int64]  # (n_nodes,): likewise; -1 for a root
    trees: NDArray[np.int64]  # (n_nodes,): tree indices, in the order of the roots
    seeds: NDArray[np.uint64]  # (n_nodes,): hashes of the tree's seed and the node's path
    offsets: NDArray[np.int64]  # (n_nodes + 1,)
    samples: NDArray[np.int32]  # (offsets[-1],): sample indices, defined by the `GrowthStrategy`

    def __len__(self) -> int:
        return len(self.nodes)

    def get_node_samples(self, position: int) -> NDArray[np.int32]:
        """Return the samples of the node at `position` in this frontier."""
        return self.samples[self.offsets[position] : self.offsets[position + 1]]


def compute_offsets(sizes: ArrayLike) -> NDArray[np.int64]:
    """Return the boundaries of consecutive segments of the given `sizes`, starting at 0."""
    return np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))


def expand_ranges(starts: NDArray[np.integer], sizes: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return ``range(start, start + size)`` for each pair, concatenated."""
    offsets = compute_offsets(sizes)
    shifts = np.repeat((starts - offsets[:-1]).astype(np.int32), sizes)
    return shifts + np.arange(offsets[-1], dtype=np.int32)


@kernel
def sum_segments(
    table: NDArray[np.float32], rows: NDArray[np.int32], offsets: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Sum ``table[rows]`` over each segment, into shape (n_segments, n_columns)."""
    sums = np.zeros((len(offsets) - 1, table.shape[1]))
    for segment in range(len(sums)):
        for row in rows[offsets[segment] : offsets[segment + 1]]:
            for column in range(table.shape[1]):
                sums[segment, column] += table[row, column]
    return sums
