"""The soak's `process` handler: adds one to the job's counter."""

import json
import sys

for line in sys.stdin:
    job = json.loads(line)
    (counter,) = job["keys"]["write"]
    if job["attempt"] <= job["payload"]["failures"]:
        reply: dict[str, object] = {"outcome": "retry", "error": "as planned"}
    else:
        reply = {"outcome": "done", "state": {counter: (job["state"][counter] or 0) + 1}}
    print(json.dumps(reply | {"seq": job["seq"]}), flush=True)
