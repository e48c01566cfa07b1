"""The transfer as a leasehold `process` handler. Only a job with a database has a claim."""

import json
import sys

from benches.workers.transfer import database, transfer, transfer_all

for line in sys.stdin:
    job = json.loads(line)
    if "jobs" in job:
        transfer_all([each["payload"] for each in job["jobs"]])
    else:
        transfer(job["payload"])
    if "claim" in job:
        database.execute("SELECT leasehold.commit(%s)", (job["claim"],))
    database.commit()
    print(json.dumps({"seq": job["seq"], "outcome": "done"}), flush=True)
