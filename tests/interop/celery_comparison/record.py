"""Collects the notes that the app writes and the events that the worker sends."""

import json
import threading
from collections import defaultdict
from contextlib import suppress

from kombu import Exchange, Queue

END = {"type": "end of the record"}


class Record:
    def __init__(self, app, notes_file, queue_name):
        self._notes, self._events = defaultdict(list), defaultdict(list)
        self.all_notes = []
        # This drops the notes of `leasehold init`, which imports the app too.
        notes_file.write_text("")
        self._file, self._partial_line = notes_file.open(), ""
        self._app, self._connection = app, app.connection_for_read()
        exchange = Exchange(app.conf.event_exchange, "topic")
        self._queue = Queue(queue_name, exchange, "#", auto_delete=True)
        self._connection.Consumer(
            [self._queue], callbacks=[self._add_events], accept=["json"], no_ack=True
        ).consume()
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    def notes(self, kind, task_id=None):
        return list(self._notes[kind, task_id])

    def names(self, kind, task_id=None):
        return [note["name"] for note in self.notes(kind, task_id)]

    def events(self, task_id=None):
        """A task's events, or else the worker's own."""
        return list(self._events[task_id])

    def event_types(self, task_id=None):
        return [event["type"] for event in self.events(task_id)]

    def finish(self):
        """Reads all that is left, once the worker has stopped."""
        with self._app.connection_for_write() as connection:
            connection.Producer().publish(END, routing_key=self._queue.name)
        self._thread.join()
        self._file.close()
        self._connection.close()

    def _collect(self):
        while END["type"] not in self.event_types():
            with suppress(TimeoutError):
                self._connection.drain_events(timeout=0.03)
            self._add_notes()

    def _add_events(self, body, _message):
        for event in body if isinstance(body, list) else [body]:
            self._events[event.get("uuid")].append(event)

    def _add_notes(self):
        *lines, self._partial_line = (self._partial_line + self._file.read()).split("\n")
        for note in map(json.loads, lines):
            self.all_notes.append(note)
            self._notes[note["kind"], note["id"]].append(note)
