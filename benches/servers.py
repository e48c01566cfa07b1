"""RabbitMQ and Redis as the benchmark sees them: queues, totals, CPU time and memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pika
import psutil  # type: ignore[import-untyped]
import redis
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import ChannelClosedByBroker

from benches.fleet import RunError, cpu_seconds
from rig import Redis, wait_for
from rig.redis_groups import QUICK_SYNC, is_synced_replica, replica_of

# In Redis, as a million keys would take Python longer than the run did. It returns the cursor, the
# number of keys deleted, and the sum of those that held a number.
SWEEP = """
local page, sum = redis.call("SCAN", ARGV[1], "MATCH", ARGV[2], "COUNT", 5000), 0
for _, key in ipairs(page[2]) do
  sum = sum + (tonumber(redis.pcall("GET", key)) or 0)
  redis.call("DEL", key)
end
return {tonumber(page[1]), #page[2], sum}
"""
DELAYS_MS = [100 * 2**step for step in range(16)]
# leasehold declares an overflow queue when it first needs it, so we look for each of this many.
OVERFLOW_QUEUES = 64


def overflow_queues(queue: str) -> list[str]:
    return [f"{queue}.delay.overflow.{n}" for n in range(OVERFLOW_QUEUES)]


def job_queues(queue: str) -> list[str]:
    """Every queue in which a job that was sent to `queue` can wait for its run."""
    names = [f"{queue}.waiting", f"{queue}.parked"]
    for served in (queue, f"{queue}.ordered"):
        names += [served, *overflow_queues(served), *(f"{served}.delay.{ms}" for ms in DELAYS_MS)]
    return names


class Servers:
    def __init__(self, amqp_url: str, redis_url: str) -> None:
        self.amqp_url, self.redis_url = amqp_url, redis_url
        self._redis = redis.Redis.from_url(redis_url, socket_timeout=None)
        self._broker_process = listener(amqp_url)
        self._redis_process = listener(redis_url)
        parameters = pika.URLParameters(amqp_url)
        parameters.heartbeat = 0  # It is not attended to while a run lasts.
        self._connection = pika.BlockingConnection(parameters)
        self._channel: BlockingChannel = self._connection.channel()

    def close(self) -> None:
        self._connection.close()

    def versions(self) -> str:
        broker = self._connection._impl.server_properties or {}
        return f"RabbitMQ {broker['version']}, Redis {self._redis.info()['redis_version']}"

    @contextmanager
    def queue(self, name: str) -> Iterator[None]:
        """A quorum queue. What a contender declares beside it is deleted with it."""
        self._channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})
        try:
            yield
        finally:
            # A new channel, as Ctrl-C may have cut the other off in the middle of a call.
            channel = self._connection.channel()
            others = [name + suffix for suffix in (".dead", ".dead.sequencer", ".DQ", ".XQ")]
            for each in [*job_queues(name), *others]:
                channel.queue_delete(each)
                channel.exchange_delete(each)
            channel.close()

    @contextmanager
    def with_replicated_redis(self, folder: Path) -> Iterator["Servers"]:
        """The same broker, beside a new Redis that has one replica."""
        with (
            Redis(folder / "primary", QUICK_SYNC) as primary,
            replica_of(primary, folder / "replica") as replica,
            closing(Servers(self.amqp_url, primary.url)) as servers,
        ):

            def is_online() -> bool:
                listed = primary.client().info("replication").get("slave0", {})
                return is_synced_replica(replica) and listed.get("state") == "online"

            wait_for("Redis's replica to sync", is_online)
            yield servers
            if not is_online():
                raise RunError("Redis lost its replica during the run")

    def consumers(self, queue: str) -> int:
        """0 for a queue that a contender has yet to declare."""
        try:
            return self._channel.queue_declare(queue, passive=True).method.consumer_count or 0
        except ChannelClosedByBroker:
            self._channel = self._connection.channel()
            return 0

    def messages(self, queue: str) -> int:
        """Those that are ready, and 0 for a queue that nobody has declared."""
        try:
            return self._channel.queue_declare(queue, passive=True).method.message_count or 0
        except ChannelClosedByBroker:
            self._channel = self._connection.channel()
            return 0

    def sweep(self, prefix: str) -> tuple[int, int]:
        """Deletes the keys that begin with `prefix`, and gives their number and their sum."""
        cursor = keys = total = 0
        while True:
            cursor, found, subtotal = self._redis.eval(SWEEP, 0, cursor, prefix + "*")
            keys, total = keys + found, total + subtotal
            if cursor == 0:
                return keys, total

    def has_key(self, key: str) -> bool:
        return bool(self._redis.exists(key))

    def redis_bytes(self) -> int:
        return int(self._redis.info("memory")["used_memory"])

    def broker_cpu(self) -> float:
        return cpu_seconds(self._broker_process)

    def redis_cpu(self) -> float:
        return cpu_seconds(self._redis_process)


def listener(url: str) -> int:
    """The id of the process that listens on the URL's port."""
    port = urlsplit(url).port
    for socket in psutil.net_connections("tcp"):
        if socket.status == psutil.CONN_LISTEN and socket.laddr.port == port and socket.pid:
            return int(socket.pid)
    raise SystemExit(f"error: no process of yours listens on port {port}, so none can be measured")
