"""An ordinary web endpoint. It knows nothing of RabbitMQ: the status is its whole answer."""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Welcome(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Keeps the connection open for the next job.

    def do_POST(self) -> None:
        user = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "@" in user.get("email", ""):
            print(f"welcome, {user['email']} (job {self.headers['Leasehold-Job-Id']})", flush=True)
            self.send_response(HTTPStatus.OK)
        else:
            self.send_response(HTTPStatus.UNPROCESSABLE_ENTITY)
        self.send_header("Content-Length", "0")
        self.end_headers()


port = int(sys.argv[1]) if len(sys.argv) > 1 else 8080
ThreadingHTTPServer(("127.0.0.1", port), Welcome).serve_forever()
