"""Greets people and counts how often: a job on each line in, a reply on each line out."""

import json
import sys

for line in sys.stdin:
    job = json.loads(line)
    [key] = job["keys"]["write"]
    times = (job["state"][key] or 0) + 1
    reply = {
        "seq": job["seq"],
        "outcome": "done",
        "state": {key: times},
        "result": {"greeting": f"Hello, {job['payload']['name']}!", "times": times},
    }
    print(json.dumps(reply), flush=True)
