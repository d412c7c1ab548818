"""Progress bars for terminals and notebooks."""

import sys
import warnings
from typing import Any, Literal

Verbosity = bool | int | Literal["auto"]

_DISPLAY_DELAY_SECONDS = 2.0  # with verbose="auto", shorter operations print nothing


def create_progress_bar(total: int, description: str, verbose: Verbosity) -> Any:
    """Create a tqdm bar of `total` steps. ``"auto"`` enables it in a terminal or notebook only."""
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets, tqdm falls back to text
        from tqdm.auto import tqdm

    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        desc=description,
        disable=not (is_interactive if verbose == "auto" else verbose),
        delay=_DISPLAY_DELAY_SECONDS if verbose == "auto" else 0,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )
