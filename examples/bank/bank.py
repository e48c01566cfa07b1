"""Moves money between two accounts: a job per line on stdin, a reply per line on stdout.

There is no locking here. leasehold holds both accounts while a job runs, and commits both
balances in one step.
"""

import json
import sys
from typing import Any


def transfer(job: dict[str, Any]) -> dict[str, Any]:
    payload = job["payload"]
    amount = payload.get("amount")
    if type(amount) is not int:
        return {"outcome": "reject", "error": f"the amount must be an integer, not {amount!r}"}

    balances = {account: balance or 0 for account, balance in job["state"].items()}
    balances[f"account:{payload['from']}"] -= amount
    balances[f"account:{payload['to']}"] += amount
    return {"outcome": "done", "state": balances}


for line in sys.stdin:
    job = json.loads(line)
    print(json.dumps({"seq": job["seq"], **transfer(job)}), flush=True)
