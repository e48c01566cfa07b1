"""One set-up under load and faults, from the start of its daemons to its history."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from chaos import checker, clients, composed, losses, remains, workload
from chaos.commits import Commits
from chaos.history import History, read_runs
from chaos.overflow import OverflowWatch
from chaos.replica import Faults, Replica, link_faults
from chaos.setups import Setup
from chaos.tracks import Tracks
from rig import Amqp, Proxy, wait_for
from rig.ports import is_listening

REPLICAS = 3
JOBS_PER_SECOND = 30
# Mean seconds between the faults of one replica's process, and of each of its links.
PROCESS_PERIOD, LINK_PERIOD = 4.0, 6.5
# Once the faults are over, work that is still missing after this long with no run is lost. It is
# twice the longest that the daemon defers a job for a stuck key.
STANDSTILL = 120
# Seconds for which jobs are still sent after a fault that is never made good.
AFTER_LASTING_FAULT = 10
# Seconds in which a replica notices a broken link, and connects again.
RECOVERY = 5


class Trial:
    def __init__(
        self,
        setup: Setup,
        folder: Path,
        binary: Path,
        stack: ExitStack,
        *,
        is_ordered: bool,
        is_fair: bool = False,
    ) -> None:
        """`is_fair` is a choice because the upgrade test starts a release with no `fair_by`."""
        self.history = History(is_ordered=is_ordered, is_fair=is_fair, failovers=setup.failovers)
        self.tracks = Tracks(folder)
        self.replicas: list[Replica] = []
        self.composed = composed.Composed()
        self.overflow = OverflowWatch()
        self.receipts_left = 0
        self._setup = setup
        self._log = folder / "runs.jsonl"
        self._log.touch()
        self._amqp = stack.enter_context(closing(Amqp(setup.amqp_urls[0])))

        watch = losses.LossWatch(self.history, self.replicas, lambda: remains.state(setup.redis()))
        damages: Faults = {kind: partial(watch.inflict, it) for kind, it in setup.damages.items()}
        for target, (faults, period) in setup.faults.items():
            self.tracks.add(target, faults | damages if target == "Redis" else faults, period)
        for number in range(REPLICAS):
            self._add_replica(folder / f"replica{number}", binary, stack)

    def _add_replica(self, folder: Path, binary: Path, stack: ExitStack) -> None:
        def through_proxies(server: str, urls: list[str]) -> list[str]:
            proxies = [stack.enter_context(Proxy(url)) for url in urls]
            self.tracks.add(f"{folder.name} to {server}", link_faults(server, proxies), LINK_PERIOD)
            return [proxy.url for proxy in proxies]

        amqp = [f"{url}?heartbeat=1" for url in through_proxies("RabbitMQ", self._setup.amqp_urls)]
        redis = dict(self._setup.redis_config)
        if not self._setup.is_redis_discovered:
            redis["url"] = through_proxies("Redis", [redis["url"]])
        config = workload.config(self._log) | {"amqp": {"url": amqp}, "redis": redis}
        bank = dict(workload.FAIR) if self.history.is_fair else {}
        if self.history.is_ordered:
            bank |= {"ordered": True, "after_dead": "continue"}
        if bank:
            config["queues"] = {workload.BANK: bank}
        composed.add_jobs(config, self._log)
        replica = stack.enter_context(Replica(folder, binary, config))
        self.replicas.append(replica)
        self.tracks.add(replica.name, replica.faults(self.history.is_ordered), PROCESS_PERIOD)

    def run(self, seed: int, seconds: float) -> None:
        with self.under_load(seed):
            self.tracks.run(seed, seconds)
            for inflict in self._setup.lasting_fault.values():
                inflict(0)
                time.sleep(AFTER_LASTING_FAULT)
            print(f"{self._log.parent.name}: the faults are over; finishing the work")

    @contextmanager
    def under_load(self, seed: int, jobs_per_second: float = JOBS_PER_SECOND) -> Iterator[None]:
        """Starts the replicas and the producers. Afterwards `history` is complete."""
        self._amqp.declare(clients.ANSWERS)
        remains.subscribe_to_events(self._amqp)
        self.composed.subscribe(self._amqp)
        self._amqp.close()
        for replica in self.replicas:
            replica.start()
            replica.daemon.wait_ready()

        urls, calm, over = self._setup.amqp_urls, threading.Event(), threading.Event()
        with ThreadPoolExecutor(3 + REPLICAS) as pool, ExitStack() as stack:
            stack.callback(calm.set)
            stack.callback(over.set)
            listener = pool.submit(clients.listen, urls, self.history, over)
            producer = pool.submit(clients.produce, urls, seed, jobs_per_second, self.history, calm)
            composer = pool.submit(self.composed.produce, urls, seed, calm)
            watchers = [pool.submit(self.overflow.follow, each, over) for each in self.replicas]
            yield
            calm.set()
            self._note_disturbances()
            producer.result()
            composer.result()
            calm_since = time.time() + RECOVERY
            self._amqp.url = next(url for url in urls if is_listening(urlsplit(url).port or 0))
            self._finish_work()
            over.set()
            for task in (listener, *watchers):
                task.result()
        self._take_stock(calm_since)

    def _note_disturbances(self) -> None:
        for replica in self.replicas:
            targets = [replica.name, f"{replica.name} to RabbitMQ", f"{replica.name} to Redis"]
            spans = [span for target in targets for span in self.tracks.spans.get(target, [])]
            self.history.disturbed |= {daemon.process.pid: spans for daemon in replica.lives}

    def _read_outcomes(self) -> None:
        self.history.dead += remains.take_dead_letters(self._amqp)
        self.history.events += remains.take_events(self._amqp)
        state = remains.state(self._setup.redis())
        apart = {key: state.pop(key) for key in list(state) if key.startswith(workload.COMPOSED)}
        self.history.state = state
        self.composed.read_outcomes(self._amqp, apart)
        self.history.miscomposed = list(self.composed.violations())
        self.history.runs = read_runs(self._log)

    def _is_idle(self) -> bool:
        """Twice over, as a message that is between two places shows in neither."""
        daemons = [replica.daemon for replica in self.replicas if replica.daemon.is_running()]
        for _ in range(2):
            if any(not daemon.is_ready() or daemon.metric("held_bytes") for daemon in daemons):
                return False
            if any(daemon.metric("order_jobs") for daemon in daemons):
                return False
            if any(remains.stray_messages(self._amqp)):
                return False
            time.sleep(1)
        return True

    def _finish_work(self) -> None:
        """Waits until every job is accounted for and no copy is left, or until nothing moves."""
        logged, moved = 0, time.monotonic()
        while time.monotonic() - moved < STANDSTILL:
            if self._is_idle():
                self._read_outcomes()
                lost = checker.no_job_is_lost(self.history, Commits(self.history))
                if not any(lost) and not any(self.composed.unfinished()):
                    return
            if (size := self._log.stat().st_size) > logged:
                logged, moved = size, time.monotonic()
            time.sleep(0.5)

    def _take_stock(self, calm_since: float) -> None:
        # Only a running replica clears up after a killed one, once its lease has lapsed.
        _outstaying(lambda: remains.stray_locks(self._setup.redis()))
        for replica in self.replicas:
            replica.stop()
            self.history.bad_exits += replica.bad_exits
            self.history.loss_reports += losses.reported_losses(replica)
        self._read_outcomes()
        self.overflow.count_queues(self._amqp)
        self.receipts_left = len(remains.receipts(self._setup.redis()))
        self.history.leftovers = [
            *remains.stray_messages(self._amqp),
            *remains.stray_receipts(self._setup.redis(), calm_since),
            *remains.stray_keys(self._setup.redis()),
            *_outstaying(lambda: remains.stray_handlers(self._log)),
        ]


def _outstaying(strays: Callable[[], Iterable[str]]) -> list[str]:
    with suppress(TimeoutError):
        wait_for("them to go", lambda: not any(strays()), every=0.5)
    return list(strays())
