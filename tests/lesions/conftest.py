import pytest

from .helpers import make_ellipsoid


@pytest.fixture(scope="module")
def two_lesions():
    return make_ellipsoid((12, 12, 10), (4, 4, 4)), make_ellipsoid((40, 40, 32), (8, 6, 6))
