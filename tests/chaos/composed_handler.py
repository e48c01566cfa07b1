"""The handler of the jobs in composed.py. Each adds to a list in its key, so a repeat shows."""

import json
import sys
import time
from typing import Any

Document = dict[str, Any]


def appended(job: Document, entry: object) -> Document:
    [key] = job["keys"]["write"]
    return {"state": {key: [*(job["state"][key] or []), entry]}}


def rows(batch: Document) -> Document:
    fates = [job["payload"]["fate"] for job in batch["jobs"]]
    if "spoils" in fates:
        return {"outcome": "reject"}
    state, failed = dict(batch["state"]), []
    for index, (job, fate) in enumerate(zip(batch["jobs"], fates, strict=True)):
        if fate == "rejected" or (fate == "flaky" and job["attempt"] == 1):
            failed.append({"index": index, "outcome": "reject" if fate == "rejected" else "retry"})
        else:
            state |= appended(job | {"state": state}, job["id"])["state"]
    changed = {key: value for key, value in state.items() if value != batch["state"][key]}
    time.sleep(0.02)
    return {"state": changed, "failed": failed, "results": [job["id"] for job in batch["jobs"]]}


def answer(job: Document) -> Document:
    payload: Any = job.get("payload")
    match job["job"]:
        case "row":
            return rows(job)
        case "import":
            children = [{"job": "row", "id": row["id"], "payload": row} for row in payload["rows"]]
            return {"enqueue": children, "then": {"job": "report", "payload": payload["id"]}}
        case "report":
            seen = {"children": job["children"], "rows": job["state"][job["keys"]["read"][0]]}
            event = {"exchange": "amq.topic", "routing_key": "imported", "payload": payload}
            return appended(job, seen) | {"publish": [event]}
        case "edit":
            return appended(job, payload["version"])
        case _:
            return appended(job, job["id"])


for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps({"seq": request["seq"], "outcome": "done"} | answer(request)), flush=True)
