"""Baseline voxel classifiers on a Gaussian filter bank, built from SciPy and scikit-learn."""

import nibabel as nib
import numpy as np
from joblib import Parallel, delayed
from lightgbm import LGBMClassifier
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier

SIGMAS, GRADIENT_SIGMAS = (1, 2, 4, 8), (1, 2)


def make_voxel_forest(n_jobs):
    forest = RandomForestClassifier(
        50, max_depth=15, max_samples=0.25, n_jobs=n_jobs, random_state=0
    )
    return VoxelClassifier(forest, n_jobs)


def make_lightgbm(n_jobs):
    # Without L2 regularization, multi-class boosting can diverge on rare classes.
    boosting = LGBMClassifier(reg_lambda=1.0, n_jobs=n_jobs, random_state=0, verbose=-1)
    return VoxelClassifier(boosting, n_jobs)


def make_unsampled_forest(n_trees, n_jobs):
    forest = RandomForestClassifier(n_trees, max_depth=15, n_jobs=n_jobs, random_state=0)
    return VoxelClassifier(forest, n_jobs, n_voxels=None)


BASELINES = {"voxel forest": make_voxel_forest, "LightGBM": make_lightgbm}


def read_array(image):
    """Return the voxels of a path or a Volume."""
    return image.array if hasattr(image, "array") else np.asarray(nib.load(image).dataobj)


class VoxelClassifier:
    """Classifies each brain voxel. Reading, filtering and classifying all use `n_jobs` threads."""

    def __init__(self, classifier, n_jobs, n_voxels=20_000):
        self.classifier, self.n_jobs, self.n_voxels = classifier, n_jobs, n_voxels

    def fit(self, X, y):
        self.classifier.fit(*self.sample_voxels(X, y))
        return self

    def sample_voxels(self, X, y):
        rng = np.random.default_rng(0)
        samples = [self.compute_features(case, rng) for case in X]
        labels = [
            read_array(label)[voxels] for label, (_, voxels, _) in zip(y, samples, strict=True)
        ]
        return np.vstack([features for features, *_ in samples]), np.hstack(labels)

    def predict(self, X):
        results = []
        for case in X:
            features, voxels, shape = self.compute_features(case)
            labels = np.zeros(shape, dtype=np.uint8)
            labels[voxels] = self.classifier.predict(features)
            is_volume = hasattr(case[0], "array")
            results.append(
                labels if is_volume else nib.Nifti1Image(labels, nib.load(case[0]).affine)
            )
        return results

    def compute_features(self, case, rng=None):
        """Return the features and the indices of all brain voxels, or of a sample of them."""
        with Parallel(self.n_jobs, prefer="threads") as parallel:
            channels = parallel(delayed(read_array)(image) for image in case)
            brain = np.logical_or.reduce([channel != 0 for channel in channels])
            (box,) = ndimage.find_objects(brain.view(np.uint8))
            mask = np.ascontiguousarray(brain[box])
            flat_indices = np.flatnonzero(mask)
            if rng is not None and self.n_voxels:
                flat_indices = np.sort(
                    rng.choice(flat_indices, min(self.n_voxels, len(flat_indices)), replace=False)
                )
            channel_features = parallel(
                delayed(apply_filter_bank)(channel[box], mask, flat_indices) for channel in channels
            )
        indices = np.unravel_index(flat_indices, mask.shape)
        voxels = tuple(index + bounds.start for index, bounds in zip(indices, box, strict=True))
        return np.hstack(channel_features), voxels, brain.shape


def apply_filter_bank(channel, mask, flat_indices):
    channel = np.ascontiguousarray(channel, dtype=np.float32)
    brain = channel[mask]
    standardized = (channel - brain.mean()) / brain.std() * mask
    responses = [standardized, *(ndimage.gaussian_filter(standardized, sigma) for sigma in SIGMAS)]
    responses += [
        ndimage.gaussian_gradient_magnitude(standardized, sigma) for sigma in GRADIENT_SIGMAS
    ]
    return np.column_stack([response.ravel()[flat_indices] for response in responses])
