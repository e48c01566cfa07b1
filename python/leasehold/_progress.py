"""Checks a job's checkpoint and its progress, and writes them as JSON."""

import json
import math
from typing import SupportsFloat

# The daemon keeps so many characters of a note.
_MAX_NOTE = 200

_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode


def encode_checkpoint(value: object) -> str:
    if value is None:
        raise ValueError("a checkpoint cannot be None, which means that the job has none")
    try:
        return _encode(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"a checkpoint must be JSON: {error}") from None


def encode_progress(done: object, total: object, note: object) -> str:
    fields: dict[str, object] = {}
    for name, given in (("done", done), ("total", total)):
        if given is not None:
            fields[name] = as_number(given)
            if fields[name] is None:
                raise TypeError(f"the progress's `{name}` must be a finite number, not {given!r}")
    if note is not None:
        # A file name in a note can hold half of a surrogate pair, which is not text.
        fields["note"] = str(note)[:_MAX_NOTE].encode(errors="backslashreplace").decode()
    return _encode(fields)


def as_number(value: object) -> float | None:
    """Returns None for all but a finite number, which may also be a Decimal or one of NumPy."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, float | SupportsFloat):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
