"""The stamps by which tasks are revoked, which the monitor and each child have a copy of."""

from typing import Any

from celery.worker import state


def add_revoked_stamps(stamps: dict[str, list[Any]]) -> None:
    """A note may be older than what this process knows, so it removes nothing."""
    for header, values in stamps.items():
        known = state.revoked_stamps.get(header, [])
        # A stamp may be a list, which a set cannot hold.
        texts = set(map(repr, known))
        state.revoked_stamps[header] = known + [it for it in values if repr(it) not in texts]
