"""scikit-learn-compatible forests for medical images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voxgrove._imaging import Volume, get_segment_values, select_segments
    from voxgrove._persistence import load, save

__all__ = ["Volume", "get_segment_values", "load", "save", "select_segments"]


def __getattr__(name: str) -> Any:
    # Lazy imports, so that `voxgrove --help` loads no large dependency.
    if name == "__version__":
        return import_module("importlib.metadata").version("voxgrove")
    if name not in __all__:
        raise AttributeError(f"module 'voxgrove' has no attribute {name!r}")
    package = "_persistence" if name in ("load", "save") else "_imaging"
    return getattr(import_module(f"voxgrove.{package}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
