"""Task events, which the monitor's event loop publishes for the children and its other threads.

Three events cost more than a short task if each is a dict that is encoded, decoded and encoded
again. So a child writes each as JSON at once, and the monitor publishes that text as it is. The
events have no `clock`, for which whoever receives them puts in its own.
"""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from celery.utils.time import utcoffset

# While events keep coming, they are passed on together once in so many seconds.
_PERIOD = 0.05
# A line to the daemon has a limit, so it has at most so many events, and so much of a traceback.
_EVENTS_PER_LINE = 1000
_MAX_TRACEBACK = 32_000
# A message to the broker is complete once it has so many characters.
_MESSAGE_SIZE = 250_000


def _as_json(value: object) -> str:
    if value is None:
        return "null"
    if type(value) is str:
        return quoted(value)
    return str(value) if type(value) is int else json.dumps(value, default=str)


class TaskEvents:
    """Stands in for Celery's event dispatcher."""

    def __init__(
        self, pass_on: Callable[[str], None], hostname: str, *, has_waiting_tasks: bool = False
    ) -> None:
        """`pass_on` takes a JSON array of events."""
        self.enabled, self._pass_on = False, pass_on
        # A process has tasks waiting only if they are very short. A line for each would slow them.
        self._has_waiting_tasks = has_waiting_tasks
        # Each event has these members, and then its time. That is written as a whole number with an
        # exponent, which is several times as fast as a float.
        self._origin = (
            f'"hostname":{quoted(hostname)},"utcoffset":{utcoffset()},"pid":{os.getpid()}'
            ',"timestamp"'
        )
        self._unsent: list[str] = []
        self._is_timer_set = False
        self._flushing = threading.Lock()

    def send(self, kind: str, **fields: Any) -> None:
        if "traceback" in fields:
            fields["traceback"] = str(fields["traceback"])[-_MAX_TRACEBACK:]
        members = "".join(f',"{name}":{_as_json(value)}' for name, value in fields.items())
        self._unsent.append(f'{{"type":"{kind}",{self._origin}:{time.time_ns()}e-9{members}}}')

    def send_received(self, request: dict[str, Any], *, has_started: bool = False) -> None:
        """`request` is the `request_dict` of Celery's request."""
        get = request.get
        about = f'{self._origin}:{time.time_ns()}e-9,"uuid":{_as_json(request["id"])}'
        self._unsent.append(
            f'{{"type":"task-received",{about},"name":{_as_json(get("shadow") or get("task"))}'
            f',"args":{_as_json(get("argsrepr", ""))},"kwargs":{_as_json(get("kwargsrepr", ""))}'
            f',"root_id":{_as_json(get("root_id"))},"parent_id":{_as_json(get("parent_id"))}'
            f',"retries":{_as_json(get("retries", 0))}'
            f',"eta":{_as_json(get("eta"))},"expires":{_as_json(get("expires"))}}}'
        )
        if has_started:
            self._unsent.append(f'{{"type":"task-started",{about}}}')

    def send_succeeded(self, uuid: object, result: object, runtime: float | None) -> None:
        self._unsent.append(
            f'{{"type":"task-succeeded",{self._origin}:{time.time_ns()}e-9,"uuid":{_as_json(uuid)}'
            f',"result":{_as_json(result)},"runtime":{int(1e9 * (runtime or 0))}e-9}}'
        )

    def flush_before_task(self) -> None:
        """A task may kill its process or hold the interpreter, and must still be seen to start."""
        if self._has_waiting_tasks:
            self.flush_soon()
        elif self._unsent:
            self.flush()

    def flush_soon(self) -> None:
        if self._unsent and not self._is_timer_set:
            self._is_timer_set = True
            self.flush()
            timer = threading.Timer(_PERIOD, self._on_timer)
            timer.daemon = True
            timer.start()

    def _on_timer(self) -> None:
        self._is_timer_set = False
        self.flush_soon()

    def flush(self) -> None:
        with self._flushing:
            while events := self._unsent[:_EVENTS_PER_LINE]:
                del self._unsent[: len(events)]
                self._pass_on(f"[{','.join(events)}]")


def publish_events(dispatcher: Any, arrays: deque[str]) -> None:
    """Takes the JSON arrays of events, and sends them in few messages."""
    while arrays:
        parts, size = [], 0
        while arrays and size < _MESSAGE_SIZE:
            parts.append(arrays.popleft()[1:-1])
            size += len(parts[-1])
        _publish(dispatcher, f"[{','.join(parts)}]")


def _publish(dispatcher: Any, events: str) -> None:
    if dispatcher.serializer == "json":
        # If the broker is down, the dispatcher is given the events, as it keeps them for later.
        with suppress(Exception), dispatcher.mutex:
            dispatcher.producer.publish(
                events,
                content_type="application/json",
                routing_key="task.multi",
                declare=[dispatcher.exchange],
                headers=dispatcher.headers,
                delivery_mode=dispatcher.delivery_mode,
            )
            return
    for fields in json.loads(events):
        del fields["hostname"], fields["utcoffset"], fields["pid"]
        dispatcher.send(fields.pop("type"), **fields)
