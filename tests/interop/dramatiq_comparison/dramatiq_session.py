"""Sends messages to one worker, and gathers what its app writes down."""

import json
from collections import Counter

from rig import wait_for


class Session:
    def __init__(self, worker, encoder):
        self.worker, self.rig, self._encoder = worker, worker.project.rig, encoder
        self.dead_queue = self.rig.queue + worker.dead_suffix
        self.dead_letters = Counter()
        self._published = Counter()
        self._probe_of_body = {}
        self._events, self._bytes_read = [], 0

    def events(self, kind, **fields):
        file = self.rig.folder / "events.notes"
        if file.exists():
            with file.open("rb") as notes:
                notes.seek(self._bytes_read)
                whole_lines = notes.read().split(b"\n")[:-1]
            self._bytes_read += sum(len(line) + 1 for line in whole_lines)
            self._events += map(json.loads, whole_lines)
        wanted = {"kind": kind, **fields}.items()
        return [event for event in self._events if wanted <= event.items()]

    def wait_for(self, count, kind, **fields):
        wait_for(f"{count} of {kind} {fields}", lambda: len(self.events(kind, **fields)) >= count)

    def send(self, name, probe, **properties):
        message = probe.message(name, self.rig.queue)
        body = self._encoder.encode(message)
        self._probe_of_body[body] = name
        self._published[name] += probe.copies
        queue = message.get("queue_name", self.rig.queue)
        self.rig.amqp.publish_all(queue, [body] * probe.copies, **properties)

    def settle(self):
        """Waits for the end of each message, and of each that has followed from one."""
        try:
            wait_for("all messages to end", lambda: not self._unsettled(), every=0.1)
        except TimeoutError as late:
            raise TimeoutError(f"{late}: {self._unsettled()}") from None

    def stories(self, name):
        """The steps of each delivery. Deliveries overlap, so their order is not compared."""
        return sorted(story["steps"] for story in self.events("story", probe=name))

    def _unsettled(self):
        self._take_dead_letters()
        # A message is noted as sent before its sender ends, so the ends must be read first.
        ends = Counter((story["probe"], story["last"]) for story in self.events("story"))
        sent = self._published + Counter(event["probe"] for event in self.events("sent"))
        return [
            name
            for name, count in sent.items()
            # A message that no middleware has heard of ends as a dead letter too.
            if ends[name, "after_ack"] + self.dead_letters[name] < count
            or ends[name, "after_nack"] > self.dead_letters[name]
        ]

    def _take_dead_letters(self):
        if count := self.rig.amqp.depth(self.dead_queue):
            for letter in self.rig.amqp.take(self.dead_queue, count):
                self.dead_letters[self._probe_of(letter.body)] += 1

    def _probe_of(self, body):
        return self._probe_of_body.get(body) or self._encoder.decode(body)["options"]["probe"]
