"""Loader for the MedMNIST archives of small 2D and 3D images."""

from pathlib import Path

import numpy as np
from sklearn.utils import Bunch

from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.validation import check_choice
from voxgrove.datasets._bunch import Dataset


def load_medmnist(path: str | PathLike, split: str = "train") -> Bunch:
    """Load one split of a MedMNIST dataset (Yang et al. 2023, https://medmnist.com).

    Parameters
    ----------
    path : path
        An archive such as ``breastmnist.npz``.
    split : {"train", "val", "test"}

    Returns
    -------
    Bunch
        images : uint8 ndarray of shape (n_samples, height, width[, depth or 3 colors])
        labels : int ndarray of shape (n_samples,), or (n_samples, n_labels) if multi-label
    """
    check_choice(split, "split", ("train", "val", "test"))
    with np.load(Path(path).expanduser()) as archive:
        keys = [f"{split}_images", f"{split}_labels"]
        if not set(keys) <= set(archive):
            raise ValueError(f"{path} has the keys {list(archive)}; expected MedMNIST's {keys}.")
        images, labels = archive[keys[0]], archive[keys[1]].astype(int)
    return Dataset(images=images, labels=labels[:, 0] if labels.shape[1:] == (1,) else labels)
