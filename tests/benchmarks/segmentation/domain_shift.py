"""Dice of both segmenters on test cases that differ from the training cases, as Markdown tables.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.domain_shift [hippocampus] [brats]

Only test cases are transformed, with their labels. Crops start from the bounding box of the nonzero
voxels, so they remove brain tissue in BraTS. The standard deviation of noise is relative to the
median nonzero intensity of each channel.
"""

import sys
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from tests.benchmarks.common import print_title, select_benchmarks
from tests.benchmarks.segmentation.utils import (
    BRATS_REGIONS,
    HIPPOCAMPUS_REGIONS,
    list_brats_files,
    list_hippocampus_files,
    load_volumes,
    make_region_scorer,
    make_segmenters,
)
from voxgrove import Volume
from voxgrove._imaging import compute_bounding_box
from voxgrove.datasets._layouts.brats import CHANNELS

UNLABELED = 255


class Case(NamedTuple):
    image: np.ndarray  # float32, of shape (x, y, z, n_channels)
    labels: np.ndarray
    affine: np.ndarray

    @property
    def mask(self):
        return self.image.any(axis=3)

    def crop(self, box):
        return self._replace(image=self.image[box], labels=self.labels[box])

    def to_volumes(self):
        return Volume(self.image, affine=self.affine), Volume(self.labels, affine=self.affine)


def load_case(image_paths, label_path, stride=1):
    channels = load_volumes(image_paths if isinstance(image_paths, list) else [image_paths])
    box = (slice(None, None, stride),) * 3
    image = np.stack([channel.array[box] for channel in channels], axis=3).astype(np.float32)
    labels = load_volumes(label_path).array[box].astype(np.uint8)
    return Case(image, labels, channels[0].affine * [stride, stride, stride, 1])


def crop_one_side(case, rng):
    case = case.crop(compute_bounding_box(case.mask))
    return case.crop(np.s_[:, round(0.2 * case.labels.shape[1]) :])


def crop_three_sides(case, rng):
    case = case.crop(compute_bounding_box(case.mask))
    label_box = compute_bounding_box(case.labels > 0)
    return case.crop(tuple(slice(min(6, edge.start), None) for edge in label_box))


def pad_case(case, rng, mode):
    image = np.pad(case.image, [(8, 8)] * 3 + [(0, 0)], mode)
    return case._replace(image=image, labels=np.pad(case.labels, 8))


def apply_bias_field(case, rng, amplitude):
    """Multiply by a linear ramp in a random direction, of 1 ± `amplitude` within the mask."""
    ramp, mask = np.tensordot(rng.normal(size=3), np.indices(case.labels.shape), 1), case.mask
    gain = np.interp(ramp, [ramp[mask].min(), ramp[mask].max()], [1 - amplitude, 1 + amplitude])
    return case._replace(image=case.image * np.float32(gain)[..., None])


def add_noise(case, rng, level, outside_mask=False):
    noise = level * np.median(case.image[case.mask], axis=0) * rng.normal(size=case.image.shape)
    is_noisy = ~case.mask if outside_mask else case.mask
    return case._replace(image=np.abs(case.image + np.float32(noise) * is_noisy[..., None]))


def rotate_case(case, rng):
    """Rotate in the axial plane, in a random direction."""
    rotate = partial(ndimage.rotate, angle=rng.choice([-15, 15]), reshape=False, mode="nearest")
    image = rotate(case.image, order=1) * rotate(case.mask, order=0)[..., None]
    return case._replace(image=image, labels=rotate(case.labels, order=0))


def thicken_slices(case, rng):
    """Average each three axial slices, and keep the labels and the mask of the central one."""
    image = ndimage.uniform_filter1d(case.image, 3, axis=2) * case.mask[..., None]
    return Case(image, case.labels, case.affine * [1, 1, 3, 1]).crop(np.s_[:, :, 1::3])


def insert_nan_slice(case, rng):
    """Erase the axial slice through the center of the labels, and exclude it from the score."""
    image, labels = case.image.copy(), case.labels.copy()
    z = int(np.nonzero(labels)[2].mean())
    image[:, :, z], labels[:, :, z] = np.nan, UNLABELED
    return case._replace(image=image, labels=labels)


def add_skull(case, rng):
    """Surround the mask with two voxels of dark bone, and then two of bright scalp."""
    distances = ndimage.distance_transform_edt(~case.mask)[..., None]
    levels = np.select([distances == 0, distances <= 2, distances <= 4], [0, 0.2, 1.5])
    skull = levels * np.median(case.image[case.mask], axis=0) * rng.normal(1, 0.1, case.image.shape)
    return case._replace(image=case.image + np.float32(skull))


def clear_channel(case, rng, name):
    return case._replace(image=case.image * (np.array(CHANNELS) != name))


SHIFTS = {
    "Unchanged": lambda case, rng: case,
    "20% cropped from one side": crop_one_side,
    "Up to 6 voxels cropped from three sides, all labels kept": crop_three_sides,
    "8 voxels of edge padding": partial(pad_case, mode="edge"),
    "8 voxels of zero padding": partial(pad_case, mode="constant"),
    **{f"Bias field of ±{a:.0%}": partial(apply_bias_field, amplitude=a) for a in (0.2, 0.3, 0.4)},
    "Noise of 15%": partial(add_noise, level=0.15),
    "Rotated by 15°": rotate_case,
    "Slices three times as thick": thicken_slices,
    "One NaN slice, scored on the others": insert_nan_slice,
}
BRATS_SHIFTS = SHIFTS | {
    "3% noise outside the brain": partial(add_noise, level=0.03, outside_mask=True),
    "A synthetic skull": add_skull,
    "FLAIR filled with zeros": partial(clear_channel, name="flair"),
    "T1c filled with zeros": partial(clear_channel, name="t1ce"),
}


def count_rejected_cases(model, X):
    """Count the cases that the default `on_shift` rejects."""
    protocol = model.protocol_
    settings = protocol.channel_names, protocol.normalizes_within_mask
    images = (protocol.load_case(case, "case") for case in X)
    return sum(any(model.training_range_.describe_shifts(image, *settings)) for image in images)


def print_table(title, train, test, regions, shifts):
    print_title(f"{title}: {len(train)} + {len(test)} cases; Dice {' / '.join(regions)}")
    X, y = zip(*(case.to_volumes() for case in train), strict=True)
    sarf, deep = (model.fit(X, y) for model in make_segmenters(n_estimators=10, on_shift="ignore"))
    print(f"The networks are {'not used' if deep.networks_ is None else 'used'}.\n")
    print("| Test cases | SARFSegmenter | DeepForestSegmenter | Rejected |\n" + "| --- " * 4 + "|")
    scorer = make_region_scorer(regions, UNLABELED)
    for name, apply_shift in shifts.items():
        rng = np.random.default_rng(0)
        X, y = zip(*(apply_shift(case, rng).to_volumes() for case in test), strict=True)
        means = (np.mean([*map(scorer, y, model.predict(X))], axis=0) for model in (sarf, deep))
        cells = (" / ".join(f"{dice:.3f}" for dice in row) for row in means)
        print(f"| {name} | {' | '.join(cells)} | {count_rejected_cases(sarf, X)} |")


def benchmark_hippocampus():
    X, y = list_hippocampus_files()
    cases = list(map(load_case, X[:60], y[:60]))
    print_table("Hippocampus", cases[:40], cases[40:], HIPPOCAMPUS_REGIONS, SHIFTS)


def benchmark_brats():
    cases = list(map(partial(load_case, stride=2), *list_brats_files()))
    print_table("BraTS at 2 mm", cases[:13], cases[13:], BRATS_REGIONS, BRATS_SHIFTS)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for benchmark in select_benchmarks(benchmark_hippocampus, benchmark_brats):
        benchmark()
