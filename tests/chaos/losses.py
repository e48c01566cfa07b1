"""Faults that destroy data in Redis, and the watch on what the fleet does about it.

Each fault keeps a whole copy of the data, and restores it once the fleet has stopped. The run then
goes on, and every promise must still hold at its end.
"""

import json
import shutil
import time
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from chaos import remains
from chaos.cache import MAXMEMORY
from chaos.history import History, Loss
from chaos.replica import Replica
from chaos.workload import BANK, LEASE
from rig import Redis, wait_for

LOSS_WORDS = "Redis has lost data"
# What Redis keeps on disk, in its folder.
DATA_FILES = ("dump.rdb", "appendonlydir")
# After a restart the daemon grants no key for this long, so going on would show only later.
PAUSE_AFTER_RESTART = LEASE + 1
# It covers a boot of RabbitMQ on a busy machine.
TIMEOUT = 90

# Takes the runs that have been answered. Redis lacks data from its entry until its exit.
Damage = Callable[[Container[str]], AbstractContextManager[None]]


def _wait_for_an_answered_commit(server: Redis, answered: Container[str]) -> None:
    """Only a commit that was made after this call counts."""

    def writers() -> set[str]:
        return {value["run"] or "" for value in remains.balances(server.client()).values()}

    earlier = writers()
    wait_for(
        "a commit to be answered",
        lambda: any(run in answered for run in writers() - earlier),
        TIMEOUT,
        every=0.1,
    )


def _wait_for_the_witness(server: Redis) -> None:
    """Until it names a later commit than all so far, only the replicas that saw one know of it."""
    oldest = "return cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1])).positions[1]"
    with server.client() as client:
        commit = int(str(client.hget(f"{remains.PREFIX}meta", "commit")))
        wait_for(
            "the witness to be written",
            lambda: int(str(client.eval(oldest, 1, f"{remains.PREFIX}witnesses", BANK))) > commit,
            TIMEOUT,
            every=0.1,
        )


def _move_data(source: Path, target: Path) -> None:
    """Replaces the data in `target`."""
    target.mkdir(exist_ok=True)
    for name in DATA_FILES:
        if (target / name).is_dir():
            shutil.rmtree(target / name)
        (target / name).unlink(missing_ok=True)
        if (source / name).exists():
            (source / name).rename(target / name)


def _restore(server: Redis) -> None:
    server.kill()
    _move_data(server.folder / "whole", server.folder)
    server.start()


@contextmanager
def restart_empty(server: Redis, answered: Container[str]) -> Iterator[None]:
    """The server must save all its data when it is stopped."""
    _wait_for_an_answered_commit(server, answered)
    server.stop()
    _move_data(server.folder, server.folder / "whole")
    server.start()
    yield
    _restore(server)


@contextmanager
def restart_from_older_snapshot(server: Redis, answered: Container[str]) -> Iterator[None]:
    """This is what a crash does to a Redis with the default persistence."""
    server.client().save()
    _move_data(server.folder, server.folder / "older")
    _wait_for_the_witness(server)
    _wait_for_an_answered_commit(server, answered)
    server.stop()
    _move_data(server.folder, server.folder / "whole")
    _move_data(server.folder / "older", server.folder)
    server.start()
    yield
    _restore(server)


@contextmanager
def evict_our_keys(server: Redis, shortfall: int, answered: Container[str]) -> Iterator[None]:
    """Redis is suddenly `shortfall` bytes over its limit, with no cache left to evict.

    The limit is lowered for a moment, as that decides how many keys go. It is raised again so that
    no job waits merely for room.
    """
    _wait_for_an_answered_commit(server, answered)
    with server.client() as client:
        while not client.info("stats")["evicted_keys"]:
            limit = max(client.info("memory")["used_memory"] - shortfall, 1)
            # Redis runs these with no other client's commands between them, so the copy is whole.
            commands = client.pipeline(transaction=False)
            commands.save()
            commands.config_set("maxmemory", limit)
            commands.ping()
            commands.config_set("maxmemory", MAXMEMORY)
            commands.execute()
            shortfall += shortfall // 2
    _move_data(server.folder, server.folder / "whole")
    yield
    _restore(server)


class LossWatch:
    """Notes in the history how the fleet takes each loss."""

    def __init__(
        self, history: History, replicas: list[Replica], state: Callable[[], object]
    ) -> None:
        self._history, self._replicas, self._state = history, replicas, state

    def inflict(self, damage: Damage, seconds: float) -> None:
        began = time.monotonic()
        with damage(self._history.answered):
            damaged, earliest_end = self._state(), time.monotonic() + PAUSE_AFTER_RESTART + seconds
            is_reported = self._wait_reported(unless=lambda: self._state() != damaged)
            time.sleep(max(earliest_end - time.monotonic(), 0))
            has_committed = self._state() != damaged
        has_resumed = all(map(_wait_resumed, self._replicas))
        self._history.losses.append(
            Loss(began, time.monotonic(), is_reported, has_committed, has_resumed)
        )

    def _wait_reported(self, unless: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and not unless():
            if any(LOSS_WORDS in (replica.readiness() or "") for replica in self._replicas):
                return True
            time.sleep(0.1)
        return False


def _wait_resumed(replica: Replica) -> bool:
    def has_resumed() -> bool:
        readiness = replica.readiness()
        return readiness is not None and LOSS_WORDS not in readiness

    with suppress(TimeoutError):
        return wait_for("the replica to go on", has_resumed, TIMEOUT, every=0.1)
    return False


def reported_losses(replica: Replica) -> Iterator[tuple[float, str]]:
    """Each warning or error of a loss in the replica's logs: its monotonic time, and the line."""
    wall_clock_lead = time.time() - time.monotonic()
    for daemon in replica.lives:
        for line in daemon.logs(LOSS_WORDS):
            if line["level"] in ("WARN", "ERROR"):
                logged = datetime.fromisoformat(line["timestamp"]).timestamp()
                yield logged - wall_clock_lead, f"{daemon.log_file}: {json.dumps(line)}"
