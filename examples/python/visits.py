"""Counts visits to each page. A `process` handler needs no SDK: a line in, a line out."""

import json
import sys

for line in sys.stdin:
    job = json.loads(line)
    [key] = job["keys"]["write"]
    visits = (job["state"][key] or 0) + 1
    reply = {"seq": job["seq"], "outcome": "done", "state": {key: visits}, "result": visits}
    print(json.dumps(reply), flush=True)  # Without the flush, the reply stays in Python's buffer.
