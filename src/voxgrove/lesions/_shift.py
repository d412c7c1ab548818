"""Detection of scans that are unlike the training scans in spacing, units or constant channels."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from voxgrove._imaging import Preprocessor
from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.preprocessing.input_shift import MAX_RATIO, compute_lengths
from voxgrove._imaging.preprocessing.normalization import describe_unit_mismatch
from voxgrove.lesions._channel import Channel


class ScanReference(NamedTuple):
    """The properties of the training scans that a `Preprocessor` does not record.

    Attributes
    ----------
    lengths : list of 3 floats, or None
        Per axis, the median of the geometric mean of the voxel size and the extent, in mm. None
        disables the spacing check.
    constant_channels : list of int
        The channels that are constant in every scan, such as an alpha channel.
    """

    lengths: list[float] | None
    constant_channels: list[int]

    @classmethod
    def fit(cls, grids: list[CanonicalGrid], scans: Iterator[list[Channel]]) -> Self:
        """Measure at least one scan. `scans` is consumed only while a channel is constant."""
        indices = [index for index, channel in enumerate(next(scans)) if channel.is_constant]
        while indices and (channels := next(scans, None)):
            indices = [index for index in indices if channels[index].is_constant]
        lengths = [compute_lengths(grid.spacing, grid.shape) for grid in grids]
        return cls(np.median(lengths, axis=0).tolist(), indices)

    def describe_shifts(
        self, protocol: Preprocessor, grid: CanonicalGrid, channels: list[Channel], name: str
    ) -> Iterator[str]:
        """Yield a sentence for each shift of the scan `name`. `channels` may be empty."""
        if self.lengths:
            # A wrong spacing changes both ratios. Cropping a scan does not change the first, and
            # resampling it changes the second much less.
            lengths = compute_lengths(grid.spacing, grid.shape)
            ratios = np.array([grid.spacing / protocol.spacing, lengths / self.lengths])
            ratios = ratios[:, : protocol.n_dims]
            is_shifted = (ratios > MAX_RATIO).all(axis=0) | (ratios < 1 / MAX_RATIO).all(axis=0)
            if is_shifted.any():
                yield (
                    f"{name} has a spacing of {grid.spacing.round(3).tolist()} mm; expected about "
                    f"{np.round(protocol.spacing, 3).tolist()}. Check the spacing and its unit."
                )
        for index, channel in enumerate(channels):
            channel_name = f"{protocol.channel_names[index]!r} of {name}"
            if channel.is_constant and index not in self.constant_channels:
                yield f"{channel_name} has the constant value {channel.background:g}."
            if scaling := protocol.scalings[index]:
                arguments = channel.sample, channel.background, scaling, channel_name
                yield from describe_unit_mismatch(*arguments)
