import numpy as np
from numpy.testing import assert_allclose

from voxgrove._imaging import Preprocessor
from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.deepforest._segmentation.inputs import compute_inputs
from voxgrove.sarf._prediction.probability_map import ProbabilityMap


def test_compute_inputs_averages_cells_and_blurs_the_coarse_prediction():
    array = np.random.default_rng(0).normal(size=(61, 6, 5, 2))
    image = Preprocessor.fit([array], None).load_case(array, "image")
    rows = np.zeros(image.mask.shape, np.int32)
    rows[45:48] = 1
    coarse_proba = ProbabilityMap(rows, np.eye(2, dtype=np.float32), np.zeros(2, np.float32))
    inputs = compute_inputs(image, coarse_proba, NetworkConfig((3, 2, 4), None, 1, 2, 2, (8,)))
    for x, y, z in np.ndindex(21, 3, 2):  # the last cells along x and z are partial
        cell = image.intensities[3 * x : 3 * x + 3, 2 * y : 2 * y + 2, 4 * z : 4 * z + 4]
        assert_allclose(inputs[:2, x, y, z], 2 * np.arcsinh(cell.mean((0, 1, 2)) / 2), atol=1e-6)
    location = inputs[2, :, 0, 0]
    assert (location.argmax(), location[0]) == (15, 0)
    assert location[13] > location[15] / 2


def test_high_pass_removes_uneven_illumination_and_keeps_thin_lines():
    lines = np.zeros((128, 128))
    lines[:, 4::8] = 1
    array = lines + np.linspace(0, 10, 128)[:, None]
    image = Preprocessor.fit([array], [lines]).load_case(array, "image")
    coarse_proba = ProbabilityMap.create_background(image.mask.shape, 2)
    config = NetworkConfig((1, 1, 1), 2, 1, 1, 2, (8,), high_pass=True)
    inputs = compute_inputs(image, coarse_proba, config)[0, 32:-32, :, 0]
    assert inputs[:, 4::8].min() > 0 > inputs[:, ::8].max()
