"""The ledger under load and faults, from the start of its servers to its books."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import psycopg
from redis import RedisError

from chaos import setups
from chaos.ledger import checker, relays, senders, workload
from chaos.ledger.freezes import Freezes
from chaos.ledger.sabotage import sabotaged
from chaos.remains import stray_messages
from chaos.replica import Faults, Replica, link_faults
from chaos.tracks import Tracks
from chaos.trial import REPLICAS, STANDSTILL
from chaos.workload import QUEUES
from rig import Amqp, Proxy, free_port
from rig.postgres import GRANTS, Database, Postgres

# Mean seconds between the faults of each track.
REPLICA_PERIOD, ENDPOINT_PERIOD, LATE_PERIOD, LINK_PERIOD = 3.5, 3.5, 3.0, 20.0
FLUSH_PERIOD, POSTGRES_PERIOD, UNCOMMITTED_PERIOD, SENDER_PERIOD = 4.0, 20.0, 10.0, 1.5
RELAY_PERIOD = 20.0


class Trial:
    def __init__(
        self, folder: Path, binary: Path, stack: ExitStack, seed: int, *, sabotage: bool
    ) -> None:
        self.books, self.tracks, self._seed = checker.Books(), Tracks(folder), seed
        self._servers = setups.sentinel(folder, stack)
        self._amqp = stack.enter_context(closing(Amqp(self._servers.amqp_urls[0])))
        self._producer = workload.Producer(seed, self.books)
        self._database = Database(stack.enter_context(Postgres(folder / "postgres")))
        schema = subprocess.check_output([binary, "database", "migrate", "--print"], text=True)
        self._database.sql((sabotaged(schema) if sabotage else schema) + GRANTS + workload.TABLES)
        self._database.sql(senders.TABLES + relays.TRIGGER)
        self._amqp.declare(senders.NUMBERS)
        new_order = partial(self._producer.new_transfer, by_outbox=True)
        self._senders = senders.Senders(self._database.url, seed, new_order)
        self._database.sql("INSERT INTO accounts SELECT unnest(%s::text[])", workload.ACCOUNTS)

        self.notes = folder / "handlers"
        self.notes.mkdir()
        for name in ["refusals", *(f"read-{account}" for account in workload.ACCOUNTS)]:
            (self.notes / name).touch()
        self.freezes = Freezes(self.notes, self._producer.add_rivals)
        command, port = workload.handler_command(self._database.url, self.notes), free_port()
        stack.callback(stack.enter_context(subprocess.Popen([*command, str(port)])).kill)

        config = workload.config(command, f"http://127.0.0.1:{port}")
        config |= {"redis": self._servers.redis_config}
        self.replicas: list[Replica] = []
        relay_links: dict[str, Proxy] = {}
        for name in (f"replica{number}" for number in range(REPLICAS)):
            link = stack.enter_context(Proxy(self._database.url))
            to_broker = stack.enter_context(Proxy(self._amqp.url))
            relay_links[name] = stack.enter_context(Proxy(link.url))
            url = f"{relay_links[name].url}?application_name={name}"
            own = config | {"databases": {"ledger": {"url": url}}}
            own["amqp"] = {"url": to_broker.url}
            replica = stack.enter_context(Replica(folder / name, binary, own))
            self.replicas.append(replica)
            ends = {k: f for k, f in replica.faults(False).items() if k.endswith(("KILL", "TERM"))}
            # A handler that has just been started again is not yet there to be frozen.
            freezes = self.freezes.of_replica(replica)
            self.tracks.add(name, freezes | ends, REPLICA_PERIOD, extra=[*freezes] * 2)
            self.tracks.add(f"{name} to PostgreSQL", link_faults("PostgreSQL", [link]), LINK_PERIOD)
            self.tracks.add(
                f"{name} to RabbitMQ", link_faults("RabbitMQ", [to_broker]), LINK_PERIOD
            )
        admin_url = self._database.server.url(self._database.name)
        self.tracks.add("relays", relays.relay_faults(admin_url, relay_links), RELAY_PERIOD)
        self._add_other_tracks()

    def _add_other_tracks(self) -> None:
        def be_late(seconds: float) -> None:
            """Some commit so near the timeout that they race with the revocation."""
            self._producer.add("late", stall=workload.TIMEOUT - 0.2 + min(seconds, 1))

        def flush(_: float) -> None:
            # A failover may be under way.
            while True:
                with suppress(RedisError, StopIteration):
                    self._servers.redis().flushall()
                    return
                time.sleep(0.2)

        late: Faults = {"endpoint: commits as its last attempt times out, or after": be_late}
        restarts = setups.restarts("PostgreSQL", self._database.server)
        self.tracks.add("Sentinel", *self._servers.faults["Redis"])
        self.tracks.add("Redis", {"Redis: FLUSHALL": flush}, FLUSH_PERIOD)
        self.tracks.add("PostgreSQL", restarts, POSTGRES_PERIOD)
        self.tracks.add("endpoint", self.freezes.of_endpoint(), ENDPOINT_PERIOD)
        self.tracks.add("late", late, LATE_PERIOD)
        uncommitted: Faults = {"handler: done with no commit": self._producer.add_uncommitted}
        self.tracks.add("uncommitted", uncommitted, UNCOMMITTED_PERIOD)
        self.tracks.add("senders", self._senders.faults(), SENDER_PERIOD)

    def run(self, seconds: float) -> None:
        for replica in self.replicas:
            replica.start()
            replica.daemon.wait_ready()
        # With state in the namespace, a FLUSHALL is a loss that stops all jobs with no database.
        self.replicas[0].command("state", "set", "opened", "true")
        calm = threading.Event()
        with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
            stack.callback(calm.set)
            producer = pool.submit(self._producer.run, self._amqp.url, calm)
            sending = pool.submit(self._senders.run, calm)
            watcher = pool.submit(self._watch_progress, calm)
            self.tracks.run(self._seed, seconds)
            print("the faults are over; finishing the work")
            calm.set()
            producer.result()
            sending.result()
            watcher.result()
        self._finish_work()
        for replica in self.replicas:
            replica.stop()
            self.books.leftovers += replica.bad_exits
        self._read_books()
        self.books.last_number = self._database.value("SELECT number FROM counter")
        numbers = self._amqp.take(senders.NUMBERS, self._amqp.depth(senders.NUMBERS))
        self.books.numbers = [message.payload for message in numbers]
        self.books.leftovers += stray_messages(self._amqp)
        self.books.leftovers += [f"{rows} rows in the outbox" for rows in [self._unsent()] if rows]
        unsent = self._database.sql("SELECT name FROM leasehold.done WHERE expires_at IS NULL")
        self.books.leftovers += [f"the done row of a {name} has no expiry" for (name,) in unsent]

    def _watch_progress(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            with suppress(psycopg.OperationalError):
                self._read_books()
            self._producer.ended = len(self.books.entries) + len(self.books.dead)

    def _read_books(self) -> None:
        for queue in (f"{queue}.dead" for queue in QUEUES):
            for letter in self._amqp.take(queue, self._amqp.depth(queue)):
                died = datetime.fromisoformat(letter.headers["leasehold-died-at"]).timestamp()
                id = letter.headers["leasehold-dead-id"]
                self.books.dead.append((id, died))
                self.books.reasons.setdefault(id, set()).add(letter.headers["leasehold-reason"])
        self.books.orders = {id for (id,) in self._database.sql("SELECT * FROM orders")}
        self.books.entries = self._database.sql("SELECT * FROM entries")
        self.books.receipts = [id for (id,) in self._database.sql("SELECT * FROM receipts")]
        self.books.balances = dict(self._database.sql("SELECT * FROM accounts"))

    def _unsent(self) -> int:
        return int(self._database.value("SELECT count(*) FROM leasehold.outbox"))

    def _finish_work(self) -> None:
        """Waits until the outbox, the broker and the replicas are empty, or nothing moves."""
        count, moved, idle = 0, time.monotonic(), 0
        # Several times over, as a message that is between two places shows in neither.
        while idle < 3 and time.monotonic() - moved < STANDSTILL:
            time.sleep(1)
            held = any(replica.daemon.metric("held_bytes") for replica in self.replicas)
            idle = 0 if held or self._unsent() or any(stray_messages(self._amqp)) else idle + 1
            self._read_books()
            if len(self.books.entries) > count:
                count, moved = len(self.books.entries), time.monotonic()
