"""The default parameters on public data."""

import os
from pathlib import Path

import pytest

from voxgrove.datasets import load_decathlon
from voxgrove.sarf import SARFSegmenter


def test_fit_on_twenty_hippocampus_cases_reaches_minimum_dice():
    directory = Path(os.environ.get("VOXGROVE_DATA", ""), "Task04_Hippocampus")
    if not directory.is_dir():
        pytest.skip("VOXGROVE_DATA does not contain Task04_Hippocampus")
    data = load_decathlon(directory)
    model = SARFSegmenter(10, random_state=0).fit(data.images[:20], data.labels[:20])
    assert model.score(data.images[20:40], data.labels[20:40]) > 0.8
