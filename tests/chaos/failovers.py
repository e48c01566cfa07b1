"""Sentinel failovers, each within a known span of time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from chaos.history import Failover
from rig import Redis, wait_for
from rig.ports import LOOPBACK
from rig.redis_groups import DOWN_AFTER_MS, SentinelGroup, ask

NEVER_MS = 24 * 3600 * 1000


class Failovers:
    def __init__(self, group: SentinelGroup) -> None:
        self.spans: list[Failover] = []
        self._group = group
        # On a busy machine the sentinels would otherwise fail over unasked, outside any span.
        self._suspect_after(NEVER_MS)

    def crash(self, _: float) -> None:
        with self._replacing_primary() as old:
            self._suspect_after(DOWN_AFTER_MS)
            old.kill()
            self._group.wait_replaced(old)
            self._suspect_after(NEVER_MS)

    def depose(self, seconds: float) -> None:
        """The old primary goes on taking writes, which are lost."""
        with self._replacing_primary():
            self._group.fail_over()
            time.sleep(seconds)

    @contextmanager
    def _replacing_primary(self) -> Iterator[Redis]:
        old, began = self._group.primary(), time.monotonic()
        wait_for("the replica to catch up", lambda: _is_replicated(old))
        yield old
        old.kill()
        self.spans.append(Failover(began, time.monotonic()))

        new = self._group.primary()
        wait_for("the sentinels to agree", lambda: self._all_name(new))
        # Or it would come back as a second primary, and an empty one.
        with old.config_file.open("a") as config:
            config.write(f"\nreplicaof {LOOPBACK} {new.port}\n")
        old.start()
        self._group.wait_whole()

    def _all_name(self, primary: Redis) -> bool:
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._group.NAME)
        address = [LOOPBACK, str(primary.port)]
        return all(ask(sentinel, *question) == address for sentinel in self._group.sentinels)

    def _suspect_after(self, milliseconds: int) -> None:
        setting = (self._group.NAME, "down-after-milliseconds", milliseconds)
        for sentinel in self._group.sentinels:
            wait_for("a sentinel to listen", partial(ask, sentinel, "SENTINEL", "SET", *setting))


def _is_replicated(primary: Redis) -> bool:
    """Whether the replica has every write made before this call."""
    # WAIT covers only what came up to its own connection's last write.
    commands = primary.client().pipeline(transaction=False)
    commands.set("barrier", "")
    commands.delete("barrier")
    commands.wait(1, 1000)
    return bool(commands.execute()[-1])
