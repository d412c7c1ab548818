import numpy as np
from numpy.testing import assert_allclose

from voxgrove._tree import compute_offsets, expand_ranges, sum_segments


def test_expand_ranges_concatenates_ranges_including_empty_ones():
    assert expand_ranges(np.array([7, 3, 0]), np.array([2, 0, 3])).tolist() == [7, 8, 0, 1, 2]
    assert expand_ranges(np.array([], dtype=int), np.array([], dtype=int)).tolist() == []


def test_sum_segments_sums_rows_per_segment():
    table = np.random.default_rng(0).random((6, 3), dtype=np.float32)
    sums = sum_segments(table, np.array([5, 1, 1, 0], dtype=np.int32), compute_offsets([3, 0, 1]))
    assert_allclose(sums, [table[5] + 2 * table[1], np.zeros(3), table[0]], rtol=1e-6)
