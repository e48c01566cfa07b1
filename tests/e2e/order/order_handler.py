"""Keeps each key's count of commits, and of those that came at another count than they expect.

A job that `is_broken` is rejected until the file that the first argument names exists.
"""

import json
import sys
from pathlib import Path

for line in sys.stdin:
    job = json.loads(line)
    payload, state = job["payload"], {}
    for key, expected in payload["expects"].items():
        old = job["state"][key] or {"count": 0, "misplaced": 0}
        misplaced = old["misplaced"] + (old["count"] != expected)
        state[key] = {"count": old["count"] + 1, "misplaced": misplaced}
    reply = {"outcome": "done", "state": state}
    if payload.get("is_broken") and not Path(sys.argv[1]).exists():
        reply = {"outcome": "reject", "error": "as planned"}
    elif payload.get("fails") and job["attempt"] == 1:
        reply = {"outcome": "retry", "error": "as planned"}
    print(json.dumps({"seq": job["seq"], **reply}), flush=True)
