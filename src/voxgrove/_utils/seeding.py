"""Conversion of the parameter `random_state` to seeds and generators."""

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

RandomStateLike = int | np.random.RandomState | None


def draw_seeds(
    random_state: RandomStateLike, n_seeds: int, high: int = 2**63
) -> NDArray[np.uint64]:
    """Draw seeds before parallel work starts. The first seeds do not depend on `n_seeds`."""
    # For None, scikit-learn would return numpy's global generator, whose state must not change.
    rng = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return rng.randint(high, size=n_seeds, dtype=np.uint64)


def spawn_generators(random_state: RandomStateLike, count: int) -> list[np.random.Generator]:
    """Return `count` independent generators. As in scikit-learn, None uses the global state."""
    (seed,) = draw_seeds(check_random_state(random_state), 1, 2**31).tolist()
    return np.random.default_rng(seed).spawn(count)
