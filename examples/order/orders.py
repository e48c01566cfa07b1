"""Takes each order from created to paid to shipped.

An event that cannot follow is rejected. That halts its order, and no other, until it is mended.
"""

import json
import sys

NEXT = {None: "created", "created": "paid", "paid": "shipped"}

for line in sys.stdin:
    job = json.loads(line)
    [key] = job["keys"]["write"]
    last, event = job["state"][key], job["payload"]["event"]
    if NEXT.get(last) == event:
        reply = {"outcome": "done", "state": {key: event}, "result": event}
    else:
        reply = {"outcome": "reject", "error": f"{event} cannot follow {last}"}
    print(json.dumps({"seq": job["seq"], **reply}), flush=True)
