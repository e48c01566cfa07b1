"""A handler for the cluster: bank.py, slowed down, with each run noted where no pod can lose it.

With the argument `http` it is a slow HTTP handler instead.
"""

import json
import os
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRANSFER_SECONDS = 0.1


def note(event: str, job_id: str) -> None:
    host, port = os.environ["WITNESS"].rsplit(":", 1)
    line = {"event": event, "id": job_id, "pod": socket.gethostname(), "daemon": os.getppid()}
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(json.dumps(line).encode() + b"\n")
        connection.recv(1)


def relay_to_bank() -> None:
    with subprocess.Popen([sys.executable, "bank.py"], stdin=subprocess.PIPE, text=True) as bank:
        for line in sys.stdin:
            job = json.loads(line)
            note("start", job["id"])
            time.sleep(job["payload"].get("seconds", TRANSFER_SECONDS))
            print(line, end="", file=bank.stdin, flush=True)


class SlowEndpoint(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note("start", payload["name"])
        time.sleep(payload["seconds"])
        note("finish", payload["name"])
        self.send_response(204)
        self.end_headers()


if sys.argv[1:] == ["http"]:
    ThreadingHTTPServer(("", 8080), SlowEndpoint).serve_forever()
else:
    relay_to_bank()
