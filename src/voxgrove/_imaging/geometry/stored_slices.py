"""The correspondence of unequally spaced stored slices and the planes of their regular grid.

stored slices   0     1             2      at the `coordinates` 0, 1.2 and 4
planes          0    1    2    3    4      with the nearest slices 0, 1, 1, 2 and 2
"""

import numpy as np
from numpy.typing import NDArray


def find_nearest_planes(coordinates: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the index of the nearest plane for each stored slice."""
    return np.floor(coordinates + 0.5).astype(np.intp)


def find_nearest_slices(coordinates: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the index of the nearest stored slice for each plane. The lower one wins a tie."""
    midpoints = (coordinates[:-1] + coordinates[1:]) / 2
    return np.searchsorted(midpoints + 1e-6, np.arange(round(coordinates[-1]) + 1))
