"""Label values and regions of each edition of the Brain Tumor Segmentation (BraTS) challenge."""

from typing import NamedTuple


class Edition(NamedTuple):
    """The name of each nonzero label value, and the label values of each scored region."""

    labels: dict[int, str]
    regions: dict[str, tuple[int, ...]]


_CORE_NAME = "necrotic and non-enhancing core"

# Each encoding applies until the next one. "brats" is the most common, used from 2017 to 2022.
EDITIONS = {
    "brats2012": Edition({1: "oedema", 2: "core"}, {"whole": (1, 2), "oedema": (1,), "core": (2,)}),
    "brats2013": Edition(
        {1: "necrosis", 2: "oedema", 3: "non-enhancing core", 4: "enhancing"},
        {"whole": (1, 2, 3, 4), "core": (1, 3, 4), "enhancing": (4,)},
    ),
    "brats": Edition(
        {1: _CORE_NAME, 2: "oedema", 4: "enhancing"},
        {"whole": (1, 2, 4), "core": (1, 4), "enhancing": (4,)},
    ),
    "brats2023": Edition(
        {1: _CORE_NAME, 2: "oedema", 3: "enhancing"},
        {"whole": (1, 2, 3), "core": (1, 3), "enhancing": (3,)},
    ),
    "brats2024": Edition(
        {1: _CORE_NAME, 2: "oedema", 3: "enhancing", 4: "resection cavity"},
        {"whole": (1, 2, 3), "core": (1, 3), "enhancing": (3,), "cavity": (4,)},
    ),
    "brats2024-paediatric": Edition(
        {1: "enhancing", 2: "non-enhancing core", 3: "cyst", 4: "oedema"},
        {"whole": (1, 2, 3, 4), "core": (1, 2, 3), "enhancing": (1,)},
    ),
}
