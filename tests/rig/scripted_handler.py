"""A process handler that does what each job's payload says, and records what it ran.

Every key of the payload is optional. In the order in which they act:

    ignore_term: true     from now on this process ignores SIGTERM
    print: "text"         writes a line that is no reply to stdout
    gate: "name"          waits until the test opens that gate
    sleep: 1.5            waits that many seconds
    kill_daemon: true     sends SIGKILL to the daemon
    exit: 1               exits without a reply, on attempts up to that one
    fail: 2               replies `retry`, on attempts up to that one (with `after`, if given)
    add: 1                adds that to every write key, counting an unset one as 0
    reply: {...}          overrides fields of the reply, which is otherwise `done`
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

FOLDER = Path(sys.argv[1])
DAEMON = os.getppid()
EVENTS = os.open(FOLDER / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
stdout_lock = threading.Lock()


def record(event: str, job: dict[str, Any], **more: object) -> None:
    line = {"event": event, "pid": os.getpid(), "seq": job["seq"], "time": time.time(), **more}
    os.write(EVENTS, json.dumps(line).encode() + b"\n")


def say(line: str) -> None:
    with stdout_lock:
        print(line, flush=True)


def answer(job: dict[str, Any], script: dict[str, Any]) -> dict[str, Any]:
    if job["attempt"] <= script.get("fail", 0):
        after = {"after": script["after"]} if "after" in script else {}
        return {"outcome": "retry", "error": f"failed attempt {job['attempt']}", **after}
    reply: dict[str, Any] = {"outcome": "done"}
    if "add" in script:
        state = job["state"]
        reply["state"] = {key: (state[key] or 0) + script["add"] for key in job["keys"]["write"]}
    return reply | dict(script.get("reply", {}))


def may_pass(gate: str) -> bool:
    try:
        (FOLDER / f"{gate}.once").unlink()
    except FileNotFoundError:
        return (FOLDER / f"{gate}.open").exists()
    return True


def run(job: dict[str, Any], script: dict[str, Any]) -> None:
    if "print" in script:
        say(script["print"])
    while "gate" in script and not may_pass(script["gate"]):
        time.sleep(0.02)
    time.sleep(script.get("sleep", 0))
    if script.get("kill_daemon") and os.getppid() == DAEMON:
        os.kill(DAEMON, signal.SIGKILL)
        os._exit(1)
    if job["attempt"] <= script.get("exit", 0):
        os._exit(1)
    reply = answer(job, script)
    record("finish", job)
    say(json.dumps({"seq": job["seq"], **reply}))


def main() -> None:
    for line in sys.stdin:
        job = json.loads(line)
        script = job["payload"] if isinstance(job["payload"], dict) else {}
        if script.get("ignore_term"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        record("start", job, daemon=DAEMON, line=line)
        threading.Thread(target=run, args=(job, script), daemon=True).start()


if __name__ == "__main__":
    main()
