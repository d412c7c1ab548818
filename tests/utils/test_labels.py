import pytest

from voxgrove._imaging.label_checks import LabelSummary, find_label_problems
from voxgrove._utils.labels import find_background, list_foreground


@pytest.mark.parametrize(
    ("values", "ignore_label", "background", "foreground"),
    [
        ([4, 0, 1, 1], None, 0, [1, 4]),
        ([1, 2], None, 1, [2]),  # ilastik
        ([-1, 1], None, -1, [1]),
        ([255], None, 0, [255]),  # entirely foreground
        ([0], None, 0, []),
        ([], None, 0, []),
        ([-1, 0, 1], -1, 0, [1]),
        ([1, 255], 255, 0, [1]),
        ([0, 1, 2], 0, 1, [2]),
        ([0, 1], 0, 1, []),
    ],
)
def test_background_is_lowest_label_value(values, ignore_label, background, foreground):
    assert find_background(values, ignore_label) == background
    assert list_foreground(values, ignore_label) == foreground


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([{0: 9, 1: 1}, {0: 9, 255: 1}, {0: 10}], "b"),
        ([{0: 9, 1: 1}, {0: 9, 65535: 1}], "b"),
        ([{0: 9, 1: 1}, {1: 9, 2: 1}], "b"),
        ([{0: 10}, {1: 9, 2: 1}], "b"),
        ([{0: 2, 1: 1, 255: 4}, {0: 9, 1: 1}], "a"),
        ([{0: 1, 1: 1, 2: 9}], "a"),
        ([{-1: 1, 0: 9, 1: 1}], "a"),
        ([{0: 9, 1: 1}, {0: 9, 2: 1}, {0: 10}, {1: 10}], ""),  # each case lacks a structure
        ([{0: 9, 1: 1}, {0: 9, 255: 1}, {0: 8, 1: 1, 255: 1}], ""),
        ([{0: 8, 1: 1, 2: 1}, {1: 9, 2: 1}], ""),  # a crop without background
        ([{0: 10}, {1: 10}], ""),
        ([{0: 1, 255: 9}, {255: 10}], ""),
        ([{0: 2, 1: 2, 2: 6}], ""),
        ([{-1: 9, 1: 1}], ""),
    ],
)
def test_find_label_problems_names_only_ambiguous_maps(counts, expected):
    summaries = {name: LabelSummary(c, {}) for name, c in zip("abcd", counts, strict=False)}
    assert "".join(find_label_problems(summaries, None)) == expected
