"""The job as a leasehold `process` handler, written as plainly as the examples are."""

import json
import os
import sys

from benches.probe import Probe

probe = Probe(os.environ["BENCH_PROBE"])

for line in sys.stdin:
    job = json.loads(line)
    probe.mark(job["payload"]["n"])
    state = {key: (count or 0) + 1 for key, count in job["state"].items()}
    print(json.dumps({"seq": job["seq"], "outcome": "done", "state": state}), flush=True)
