"""The state of a job's keys, and what the job has changed in it."""

import json
import marshal
from typing import Any


class State:
    __slots__ = ("_before", "_unchanged", "expiries", "values")

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.expiries: dict[str, float | str | None] = {}
        self._before = {key: json.dumps(value) for key, value in values.items()}
        # The fingerprint that the values had when they were last found to be unchanged.
        self._unchanged: bytes | None = None

    def changes(self) -> dict[str, Any]:
        """The `state` of a reply. A key with an expiry is in it, as an expiry needs a value."""
        after = dict.fromkeys(self._before) | dict.fromkeys(self.expiries) | self.values
        return {
            key: value
            for key, value in after.items()
            if key in self.expiries or json.dumps(value) != self._before.get(key)
        }

    def is_changed(self) -> bool:
        """Each checkpoint asks this, so it avoids writing the values as JSON every time."""
        fingerprint = _fingerprint(self.values)
        if self.expiries or fingerprint is None or fingerprint != self._unchanged:
            if self.changes():
                return True
            self._unchanged = fingerprint
        return False


def _fingerprint(values: dict[str, Any]) -> bytes | None:
    """Unlike `==`, this tells 1 from True. Version 2 is the last that ignores object identity."""
    try:
        return marshal.dumps(values, 2)
    except ValueError:
        return None
