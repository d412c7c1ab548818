"""The containers that the loaders return."""

import reprlib
from typing import Any

import numpy as np
from sklearn.utils import Bunch


class CaseList(list[Any]):
    """A list with one entry per case that also takes index arrays and boolean masks."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return CaseList(super().__getitem__(key))
        if isinstance(key, tuple) or not np.ndim(key):
            return super().__getitem__(key)
        indices = np.arange(len(self))[key]  # NumPy validates the bounds and the length of a mask
        return CaseList(map(super().__getitem__, indices))


class Dataset(Bunch):
    """A `Bunch` whose repr has one short line per field. Per-case lists become `CaseList`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        for key in "images", "labels", "names", "groups":
            if isinstance(fields.get(key), list):
                self[key] = CaseList(fields[key])

    def __repr__(self) -> str:
        lines = (f"    {key}={_summarize_field(key, value)},\n" for key, value in self.items())
        return f"Dataset(\n{''.join(lines)})"


def _summarize_field(key: str, value: Any) -> str:
    if hasattr(value, "shape"):
        return f"<{type(value).__name__} of shape {value.shape}>"
    if isinstance(value, list) and key in ("images", "labels"):
        return f"<{len(value)} cases>"
    if isinstance(value, list) and key == "groups":
        return f"<{len(set(value))} patients>"
    formatter = reprlib.Repr()
    formatter.maxlist = 2 if key == "names" else 6
    formatter.maxdict = 1 if key == "incomplete" else 3
    return formatter.repr(list(value) if isinstance(value, list) else value)
