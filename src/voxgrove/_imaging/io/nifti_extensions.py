"""JSON values in the comment extensions of a NIfTI header."""

import json
from typing import Any

from nibabel.nifti1 import Nifti1Extension

_COMMENT_CODE = 6


def create_json_extension(prefix: bytes, value: Any) -> Nifti1Extension:
    """Serialize `value` after a `prefix` that identifies it."""
    return Nifti1Extension(_COMMENT_CODE, prefix + json.dumps(value).encode())


def read_json_extension(header: Any, prefix: bytes) -> Any:
    """Return the value with `prefix` from any nibabel `header`, or None."""
    for extension in getattr(header, "extensions", ()):
        content = extension.get_content() if extension.get_code() == _COMMENT_CODE else b""
        if content.startswith(prefix):
            return json.loads(content.removeprefix(prefix).rstrip(b"\0"))
    return None
