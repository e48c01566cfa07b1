"""A handler with a monitor, which writes whatever lines a job's payload asks for."""

import json
import os
import sys
import time
from pathlib import Path

role = os.environ["LEASEHOLD_ROLE"]
kept = []


def write(value):
    print(json.dumps(value), flush=True)


def note(value):
    with open(f"{role}.notes", "a") as file:
        file.write(json.dumps(value) + "\n")


def run(job):
    asked = job["payload"]
    note({"pid": os.getpid()})
    kept.append(b"x" * asked.get("keep", 0))
    if "timeout" in asked:
        write({"set_timeout": {"seq": job["seq"], **asked["timeout"]}})
    if "tell" in asked:
        write({"to_monitor": asked["tell"]})
    time.sleep(asked.get("sleep", 0))
    if asked.get("die"):
        sys.exit(3)


if role == "monitor":
    while Path("monitor waits").exists():
        time.sleep(0.01)
    write({"to_children": "hello"})
    write({"started": {}})
for line in map(json.loads, sys.stdin):
    if "seq" not in line:
        note(line)
        if line.get("from_child") == "list":
            write({"list_running": {}})
        continue
    if "ended" in line:
        note(line["ended"])
        if line["payload"].get("kills_monitor"):
            sys.exit(1)
    else:
        run(line)
    write({"seq": line["seq"], "outcome": "done"})
