"""An application's cache, which shares leasehold's Redis and fills it."""

import itertools
import time

from redis.client import Pipeline

from rig import Redis

PREFIX = "cache:"
MAXMEMORY = 32 * 2**20
# With its header, an entry of this length takes one allocation of ENTRY_BYTES.
ENTRY_BYTES, ENTRY_LENGTH = 2**18, 2**18 - 64
ENTRY_SECONDS = 24 * 3600
# Above the share at which the daemon takes Redis to be full, and below that at which Redis evicts.
NEARLY_FULL = 0.92


def limited(policy: str) -> str:
    """Lines of redis.conf."""
    return f"maxmemory {MAXMEMORY}\nmaxmemory-policy {policy}"


class Cache:
    def __init__(self, server: Redis) -> None:
        self._server = server
        self._serial = itertools.count()

    def overflow(self) -> None:
        """Writes more than Redis can hold."""
        commands = self._server.client().pipeline(transaction=False)
        for _ in range(5 * MAXMEMORY // 4 // ENTRY_BYTES):
            self._add_entry(commands)
        commands.execute()

    def fill_nearly_for(self, seconds: float) -> None:
        with self._server.client() as client:
            while client.info("memory")["used_memory"] < NEARLY_FULL * MAXMEMORY:
                commands = client.pipeline(transaction=False)
                self._add_entry(commands)
                commands.execute()
        time.sleep(seconds)
        self.clear()

    def clear(self) -> None:
        with self._server.client() as client:
            if entries := client.keys(f"{PREFIX}*"):
                client.delete(*entries)

    def _add_entry(self, commands: Pipeline) -> None:
        """SETRANGE makes a large value from a short command."""
        name = f"{PREFIX}{next(self._serial)}"
        commands.setrange(name, ENTRY_LENGTH, "x")
        commands.expire(name, ENTRY_SECONDS)
