"""A handler of batches: `batch_handler.py LOG`, as a `process` child or an `exec` command.

It logs each call, and without a database adds one to each job's write keys. In a payload, `spoils`
crashes it, `fails` is that job's outcome in `failed`, `gate` is a file to wait for, and `reply`
overrides the reply. The file `LOG.replies` exists once it has replied.
"""

import json
import os
import sys
import time

log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

for line in sys.stdin:
    os.write(log, line.encode())
    batch = json.loads(line)
    state, failed, overrides = {}, [], {}
    for index, job in enumerate(batch["jobs"]):
        script = job["payload"]
        while "gate" in script and not os.path.exists(script["gate"]):
            time.sleep(0.02)
        if script.get("spoils"):
            sys.exit("spoilt")
        overrides |= script.get("reply", {})
        if "fails" in script:
            failed.append({"index": index, "outcome": script["fails"], "error": "not this one"})
            continue
        for key in [] if "claim" in batch else job["keys"]["write"]:
            state[key] = state.get(key, batch["state"][key] or 0) + 1
    results = [job["payload"].get("n") for job in batch["jobs"]]
    reply = {"outcome": "done", "state": state, "failed": failed, "results": results}
    print(json.dumps({"seq": batch["seq"], **reply, **overrides}), flush=True)
    os.close(os.open(f"{sys.argv[1]}.replies", os.O_CREAT))
