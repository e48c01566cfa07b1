"""The ways in which a caller can give a length of time."""

from datetime import timedelta

Duration = float | str | timedelta
"""Seconds, text such as "1h 30m", or a timedelta."""


def as_written(duration: Duration | None) -> float | str | None:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
