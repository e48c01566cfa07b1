"""The file in which all of a worker's processes write what happens to them."""

import json
import os
import time
from pathlib import Path

FILE = "comparison.notes"
# No task waits longer than this, so a process that nobody ends is not left behind.
LONGEST_WAIT = 60


def note(kind, name, task_id=None, **details):
    """Adds a line in one write, so that the lines of several processes do not mix."""
    line = {"kind": kind, "name": name, "id": task_id, "pid": os.getpid(), **details}
    with open(FILE, "ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")


def count(kind, name, task_id):
    start = json.dumps({"kind": kind, "name": name, "id": task_id})[:-1]
    return Path(FILE).read_text().count(start)


def wait_until(condition):
    deadline = time.monotonic() + LONGEST_WAIT
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
