"""Brings a worker's log records to the tests, as the suite does from its own worker's children."""

import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "LEASEHOLD_TEST_LOG_SOCKET"
FIELDS = ["name", "levelno", "levelname", "msg", "args", "data"]


class Forwarder(logging.Handler):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: getattr(record, name, None) for name in FIELDS}
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._path)
            connection.sendall(json.dumps(fields, default=str).encode())


@contextmanager
def receiving(folder: Path) -> Iterator[dict[str, str]]:
    """Gives the variable that tells a worker where to send its records."""
    path = str(folder / "logs")
    with socket.create_server(path, family=socket.AF_UNIX) as server:

        def receive() -> None:
            while True:
                with server.accept()[0] as connection, connection.makefile() as text:
                    fields = json.load(text)
                if isinstance(fields["args"], list):
                    fields["args"] = tuple(fields["args"])
                logging.getLogger().handle(logging.makeLogRecord(fields))

        threading.Thread(target=receive, daemon=True).start()
        yield {VARIABLE: path}
