"""A `process` handler that takes, for each job, the step that a test puts into `<id>.steps`.

A step is an object, which is written to stdout with the job's `seq` and ends the run if it has an
`outcome`, or a list of such objects. The payload's `on_start`, `on_stop` and `on_drain` are steps
to take at those events. Every line that the child reads goes into the file `received`, with its
process id. The arguments are the notices to ask for.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

writing = threading.Lock()
running = {}


def take_step(seq, step):
    lines = step if isinstance(step, list) else [step]
    with writing:
        if seq in running:
            print(*(json.dumps({"seq": seq, **line}) for line in lines), sep="\n", flush=True)
        if "outcome" in lines[-1]:
            running.pop(seq, None)


def watch_steps():
    while True:
        for seq, job in list(running.items()):
            steps, taken = Path(f"{job['id']}.steps"), Path(f"taken.{os.getpid()}")
            try:
                steps.rename(taken)
            except FileNotFoundError:
                continue
            take_step(seq, json.loads(taken.read_text()))
        time.sleep(0.01)


time.sleep(float(os.environ.get("START_UP_SECONDS", "0")))
if sys.argv[1:]:
    print(json.dumps({"notices": sys.argv[1:]}), flush=True)
threading.Thread(target=watch_steps, daemon=True).start()
with open("received", "ab", buffering=0) as received:
    for text in sys.stdin:
        line = json.loads(text)
        received.write(json.dumps(line | {"pid": os.getpid()}).encode() + b"\n")
        if "job" in line:
            running[line["seq"]] = line
        event = "on_start" if "job" in line else "on_stop" if "stop" in line else "on_drain"
        payload = running.get(line["seq"], {}).get("payload") or {}
        if event in payload:
            take_step(line["seq"], payload[event])
