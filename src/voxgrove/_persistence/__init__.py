"""Model files: arrays and a JSON manifest in one zip archive, with no pickle."""

from voxgrove._persistence.estimators import load, save

__all__ = ["load", "save"]
