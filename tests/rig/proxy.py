"""A TCP proxy that breaks the link to a server in the ways that networks do."""

import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from rig.ports import LOOPBACK, free_port


class _Flow:
    """One direction of a connection."""

    def __init__(self, source: socket.socket, sink: socket.socket, proxy: "Proxy") -> None:
        self.open = threading.Event()
        self._source, self._sink, self._proxy = source, sink, proxy
        self._chunks: queue.Queue[tuple[float, bytes]] = queue.Queue(maxsize=1024)
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def cut(self) -> None:
        for end in (self._source, self._sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.open.set()

    def close_sink(self) -> None:
        with suppress(OSError):
            self._sink.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with suppress(OSError):
            while chunk := self._source.recv(65536):
                self._chunks.put((time.monotonic() + self._proxy.latency, chunk))
        self._chunks.put((0, b""))

    def _write(self) -> None:
        while True:
            due, chunk = self._chunks.get()
            time.sleep(max(0, due - time.monotonic()))
            self.open.wait()
            if not chunk:
                return self.cut()
            with suppress(OSError):
                self._sink.sendall(chunk)


class Proxy:
    """Stands before the server at `target`; `url` is that URL, by way of the proxy."""

    def __init__(self, target: str) -> None:
        parts = urlsplit(target)
        login, at, _ = parts.netloc.rpartition("@")
        self.port = free_port()
        self.url = parts._replace(netloc=f"{login}{at}{LOOPBACK}:{self.port}").geturl()
        self.latency = 0.0
        self.accepted = 0
        self._target = (parts.hostname, parts.port or 0)
        self._lock = threading.Lock()
        self._links: list[tuple[_Flow, _Flow]] = []
        self._passes = (True, True)
        self._listener: socket.socket | None = None
        self.restore()

    def cut(self) -> None:
        """Closes every connection; new ones work."""
        with self._lock:
            links, self._links = self._links, []
        for link in links:
            for flow in link:
                flow.cut()

    def refuse(self) -> None:
        """An outage: closes every connection and refuses new ones, until `restore`."""
        with self._lock:
            listener, self._listener = self._listener, None
        if listener is not None:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        self.cut()

    def silence(self, *, requests: bool = True, replies: bool = True, new: bool = True) -> None:
        """Holds bytes back, closing nothing, until `restore`. `new=False` spares later links."""
        with self._lock:
            self._pass(not requests, not replies)
            if new:
                self._passes = (not requests, not replies)

    def drop_unnoticed(self) -> None:
        """The server sees every connection close. Its clients hear nothing, until `restore`."""
        self.silence()
        with self._lock:
            for requests, _ in self._links:
                requests.close_sink()

    def slow(self, latency: float) -> None:
        """Delays each direction by `latency` seconds, until `restore`."""
        self.latency = latency

    def restore(self) -> None:
        with self._lock:
            self.latency = 0.0
            self._passes = (True, True)
            self._pass(True, True)
            if self._listener is None:
                self._listener = socket.create_server((LOOPBACK, self.port))
                threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def _pass(self, *directions: bool) -> None:
        for link in self._links:
            for flow, passes in zip(link, directions, strict=True):
                (flow.open.set if passes else flow.open.clear)()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self._link(listener.accept()[0])

    def _link(self, client: socket.socket) -> None:
        self.accepted += 1
        try:
            server = socket.create_connection(self._target)
        except OSError:
            return client.close()
        with self._lock:
            if self._listener is None:
                server.close()
                return client.close()
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = (_Flow(client, server, self), _Flow(server, client, self))
            for flow, passes in zip(link, self._passes, strict=True):
                if passes:
                    flow.open.set()
            self._links.append(link)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.refuse()
