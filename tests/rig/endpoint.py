"""An HTTP endpoint that records its requests, and answers as a test tells it to."""

import ssl
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from rig.ports import LOOPBACK, free_port
from rig.waiting import PATIENCE, wait_for


@dataclass
class Request:
    path: str
    headers: Message
    body: bytes
    client_port: int
    time: float


@dataclass
class Answer:
    """With no status, the connection is closed in place of an answer."""

    status: int | None = 204
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    gate: threading.Event | None = None


class Endpoint:
    """Gives its answers in turn, and then 204. It listens only within a `with` block."""

    def __init__(self, *answers: Answer, tls: ssl.SSLContext | None = None) -> None:
        self.requests: list[Request] = []
        self._answers = iter(answers)
        self._tls = tls
        self._port = free_port()
        self.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{self._port}/jobs"

    def wait_requests(self, count: int = 1) -> list[Request]:
        wait_for(f"{count} requests", lambda: len(self.requests) >= count)
        return self.requests

    def _serve(self, call: BaseHTTPRequestHandler) -> None:
        body = call.rfile.read(int(call.headers["Content-Length"]))
        answer = next(self._answers, Answer())
        port = call.client_address[1]
        self.requests.append(Request(call.path, call.headers, body, port, time.time()))
        if answer.gate:
            answer.gate.wait(PATIENCE)
        if answer.status is None:
            call.close_connection = True
            return
        call.send_response(answer.status)
        for name, value in {"Content-Length": str(len(answer.body)), **answer.headers}.items():
            call.send_header(name, value)
        call.end_headers()
        call.wfile.write(answer.body)

    def __enter__(self) -> Self:
        serve = self._serve

        class Call(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                serve(self)

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server((LOOPBACK, self._port), Call)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
