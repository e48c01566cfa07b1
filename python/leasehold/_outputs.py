"""The messages that a job sends once it is committed."""

from collections.abc import Callable
from typing import Any

Reply = dict[str, Any]


class Outputs:
    __slots__ = ("follow_ups", "published", "then")

    def __init__(self) -> None:
        self.follow_ups: list[dict[str, Any]] = []
        self.published: list[dict[str, Any]] = []
        self.then: dict[str, Any] | None = None

    def as_fields(self, result: object) -> dict[str, Any]:
        """The fields that a reply and the second argument of `leasehold.commit` have in common."""
        fields: dict[str, Any] = {}
        if result is not None:
            fields["result"] = result
        if self.follow_ups:
            fields["enqueue"] = self.follow_ups
        if self.then:
            fields["then"] = self.then
        if self.published:
            fields["publish"] = self.published
        return fields

    def clear(self) -> None:
        self.follow_ups, self.published, self.then = [], [], None

    def save(self) -> Callable[[], None]:
        """Returns a function that brings the messages back to what they are now."""
        saved = list(self.follow_ups), list(self.published), self.then

        def restore() -> None:
            self.follow_ups, self.published, self.then = saved

        return restore
