"""A round trip in front of Redis, as a network would add it, and its measurement."""

import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from benches.contenders import PROGRAMS

PINGS = 50


def round_trip_ms(url: str) -> float:
    """The median time from a PING to its answer."""
    parts, times = urlsplit(url), []
    with socket.create_connection((parts.hostname, parts.port or 6379)) as connection:
        for _ in range(PINGS):
            began = time.perf_counter()
            connection.sendall(b"PING\r\n")
            connection.recv(1024)
            times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


@contextmanager
def _relay(url: str, delay_ms: float) -> Iterator[str]:
    parts = urlsplit(url)
    login, at, server = parts.netloc.rpartition("@")
    command = [str(PROGRAMS / "bench-relay"), server, str(round(1000 * max(delay_ms, 0)))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout
            port = int(relay.stdout.readline())
            yield parts._replace(netloc=f"{login}{at}127.0.0.1:{port}").geturl()
        finally:
            relay.kill()


@contextmanager
def farther_away(url: str, added_ms: float) -> Iterator[str]:
    """A URL for the same Redis, with that much more round trip."""
    if not added_ms:
        yield url
        return
    # The relay's own hops and its timer's lateness are part of what it adds.
    with _relay(url, added_ms) as trial:
        excess = round_trip_ms(trial) - round_trip_ms(url) - added_ms
    with _relay(url, added_ms - excess) as relayed:
        yield relayed
