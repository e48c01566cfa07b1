"""The handler of every chaos job: `handler.py LOG` as a `process` child.

Each value that it writes names the run that wrote it, and each run logs the values that it was
given. So the final state leads back, run by run, through every commit that counts.

It imports little, as it is killed and started again all the time.
"""

import json
import os
import sys
import threading
import time

UNSET = {"balance": 0, "run": None, "fence": 0}
DAEMON = os.getppid()
# When this child's grouped runs ended, by name.
ended: dict[object, float] = {}


def invite_fault(seen: list[object]) -> None:
    """Tells a fault that waits for an open group, by deleting its file, that this is the moment."""
    if any(time.monotonic() - ended.get(run, 0) < 0.005 for run in seen):
        try:
            os.unlink(f"fault-waits-for-{DAEMON}")
        except FileNotFoundError:
            return
        time.sleep(0.01)


def answer(line: str, log: int) -> None:
    began, job = time.monotonic(), json.loads(line)
    run, payload = os.urandom(8).hex(), job["payload"]
    saw = {key: value or UNSET for key, value in job["state"].items()}
    invite_fault([value["run"] for value in saw.values()])
    wrote = {
        key: {"balance": saw[key]["balance"] + amount, "run": run, "fence": job["fence"]}
        for key, amount in payload["change"].items()
    }
    time.sleep(payload.get("work", 0))

    reply: dict[str, object]
    if payload.get("dies") == "rejected":
        reply = {"outcome": "reject", "error": run, "state": wrote}
    elif payload.get("dies") == "exhausted" or job["attempt"] <= payload.get("failures", 0):
        reply = {"outcome": "retry", "error": run, "state": wrote}
    else:
        reply = {"outcome": "done", "state": wrote, "result": run}
        if follow_up := payload.get("follow_up"):
            parented = follow_up["payload"] | {"parent": run}
            reply["enqueue"] = [follow_up | {"payload": parented}]
        if event := payload.get("event"):
            reply["publish"] = [event | {"payload": run}]

    record = {
        "name": run,
        "job": job["job"],
        "id": payload["id"],
        "daemon": DAEMON,
        "parent": payload.get("parent"),
        "fence": job["fence"],
        "saw": saw,
        "wrote": wrote,
        "outcome": reply["outcome"],
        "has_event": "publish" in reply,
        "began": began,
        "ended": time.monotonic(),
    }
    if job["job"] == "grouped":
        ended[run] = time.monotonic()
    # Logged before the reply, so a run whose line is missing or torn cannot have committed.
    os.write(log, f"\n{json.dumps(record)}".encode())
    os.write(1, f"{json.dumps(reply | {'seq': job['seq']})}\n".encode())


if __name__ == "__main__":
    shared_log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for request in sys.stdin:
        threading.Thread(target=answer, args=[request, shared_log]).start()
