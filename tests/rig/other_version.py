"""A relay that makes the broker look like a version which cannot be installed for the tests."""

import re
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from rig.ports import LOOPBACK

METHOD_FRAME = 1
CONNECTION_START, CHANNEL_CLOSE = b"\0\x0a\0\x0a", b"\0\x14\0\x28"
QUEUE_DECLARE, BASIC_CONSUME, BASIC_GET = b"\0\x32\0\x0a", b"\0\x3c\0\x14", b"\0\x3c\0\x46"
PRECONDITION_FAILED = 406
MISSING = b"the relay refuses this"
# What 4.3 says of a classic queue.
REFUSAL = (
    b"PRECONDITION_FAILED - invalid arg 'x-consumer-timeout' for queue 'q' in vhost '/' "
    b"of queue type rabbit_classic_queue"
)


def _short(text: bytes) -> bytes:
    return bytes([len(text)]) + text


class OtherVersion:
    """Greets as `version`. From 4.3 it refuses `x-consumer-timeout`: in a declare of a classic
    queue, and in every consume, so it is for tests whose work queue is classic."""

    def __init__(self, target: str, version: str) -> None:
        parts = urlsplit(target)
        self._target, self._version = (parts.hostname, parts.port or 0), version
        self._listener = socket.create_server((LOOPBACK, 0))
        address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@{address}").geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    def _request(self, method: bytes) -> bytes:
        """A request to refuse becomes one over which the broker closes the channel too."""
        is_declare = method.startswith(QUEUE_DECLARE) and b"classic" in method
        is_refused = is_declare or method.startswith(BASIC_CONSUME)
        if self._version.startswith("4.3") and is_refused and b"x-consumer-timeout" in method:
            return BASIC_GET + b"\0\0" + _short(MISSING) + b"\0"
        return method

    def _reply(self, method: bytes) -> bytes:
        if method.startswith(CHANNEL_CLOSE) and MISSING in method:
            return (
                CHANNEL_CLOSE
                + struct.pack(">H", PRECONDITION_FAILED)
                + _short(REFUSAL)
                + BASIC_CONSUME
            )
        if method.startswith(CONNECTION_START) and (found := re.search(b"\x07versionS", method)):
            [length] = struct.unpack_from(">I", method, found.end())
            version = self._version.encode().ljust(length, b"0")[:length]
            return method[: found.end() + 4] + version + method[found.end() + 4 + length :]
        return method

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, broker = self._listener.accept()[0], socket.create_connection(self._target)
                broker.sendall(client.recv(8, socket.MSG_WAITALL))
                for flow in ((client, broker, self._request), (broker, client, self._reply)):
                    flow[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=flow, daemon=True).start()

    @staticmethod
    def _pass(source: socket.socket, sink: socket.socket, edit: Callable[[bytes], bytes]) -> None:
        with suppress(OSError, struct.error), source.makefile("rb") as frames:
            while True:
                kind, channel, length = struct.unpack(">BHI", frames.read(7))
                payload, end = frames.read(length), frames.read(1)
                payload = edit(payload) if kind == METHOD_FRAME else payload
                sink.sendall(struct.pack(">BHI", kind, channel, len(payload)) + payload + end)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
