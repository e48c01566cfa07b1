"""A plain AMQP client: a producer that knows nothing of leasehold, and a look into its queues."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pika
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPError, ChannelClosedByBroker

from rig.waiting import PATIENCE, wait_for

NOT_FOUND = 404
# Every delay queue that the daemon may declare, in milliseconds.
DELAY_LEVELS = [100 * 2**level for level in range(26)]
# The numbers of its overflow queues: the shared one, 31 for large backlogs, and a spare.
OVERFLOW_NUMBERS = range(33)


@dataclass(frozen=True)
class Message:
    body: bytes
    properties: pika.BasicProperties
    routing_key: str

    @property
    def payload(self) -> Any:
        return json.loads(self.body)

    @property
    def headers(self) -> dict[str, Any]:
        return dict(self.properties.headers or {})


def _body(payload: object) -> bytes:
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


class Amqp:
    """Connects when first used, and again after `close`, which a broker restart calls for."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection: pika.BlockingConnection | None = None

    @contextmanager
    def channel(self) -> Iterator[BlockingChannel]:
        if self._connection is None or not self._connection.is_open:
            parameters = pika.URLParameters(self.url)
            parameters.heartbeat = 0  # Nothing serves this connection while a test waits.
            self._connection = pika.BlockingConnection(parameters)
        channel = self._connection.channel()
        try:
            yield channel
        finally:
            if channel.is_open:
                channel.close()

    def close(self) -> None:
        if self._connection is not None:
            with suppress(AMQPError):
                self._connection.close()
            self._connection = None

    def declare(self, queue: str, kind: str = "quorum", **arguments: object) -> None:
        """Declares a durable queue: `delivery_limit=3` is the argument `x-delivery-limit`."""
        table: dict[str, Any] = {f"x-{k.replace('_', '-')}": v for k, v in arguments.items()}
        with self.channel() as channel:
            channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind, **table})

    def publish(
        self, routing_key: str, payload: object, *, exchange: str = "", **properties: Any
    ) -> None:
        """Publishes bytes as they are and the rest as JSON: persistent, routed and confirmed."""
        basic = pika.BasicProperties(**{"delivery_mode": 2, **properties})
        with self.channel() as channel:
            channel.confirm_delivery()
            channel.basic_publish(exchange, routing_key, _body(payload), basic, mandatory=True)

    def publish_all(self, queue: str, payloads: Iterable[object], **properties: Any) -> None:
        """Publishes in one transaction, which is much faster than a confirm each."""
        basic = pika.BasicProperties(**{"delivery_mode": 2, **properties})
        with self.channel() as channel:
            channel.tx_select()
            for payload in payloads:
                channel.basic_publish("", queue, _body(payload), basic)
            channel.tx_commit()

    def exists(self, queue: str) -> bool:
        return self._counts(queue) is not None

    def depth(self, queue: str) -> int:
        """Ready messages, so not those that a consumer holds; 0 for a missing queue."""
        return (self._counts(queue) or (0, 0))[0]

    def consumers(self, queue: str) -> int:
        return (self._counts(queue) or (0, 0))[1]

    def delayed(self, queue: str) -> int:
        """Messages in the delay queues of a work queue."""
        return sum(self.depth(f"{queue}.delay.{level}") for level in DELAY_LEVELS)

    def overflow_queues(self, queue: str) -> list[str]:
        """Those of a work queue that exist. They are numbered in a row, but one may be missing."""
        found: list[str] = []
        for number in OVERFLOW_NUMBERS:
            if self.exists(name := f"{queue}.delay.overflow.{number}"):
                found.append(name)
            elif number > len(found):
                break
        return found

    def set_aside(self, queue: str) -> int:
        """Ready messages in the overflow queues of a work queue."""
        return sum(map(self.depth, self.overflow_queues(queue)))

    def take(self, queue: str, count: int = 1, timeout: float = PATIENCE) -> list[Message]:
        """Waits for `count` messages, and removes and returns them."""
        wait_for(f"{count} in {queue}", lambda: self.depth(queue) >= count, timeout)
        messages: list[Message] = []
        with self.channel() as channel:
            for _ in range(count):
                method, properties, body = channel.basic_get(queue, auto_ack=True)
                assert method and properties and isinstance(body, bytes), f"{queue} ran dry"
                messages.append(Message(body, properties, str(method.routing_key)))
        return messages

    def delete(self, queue: str) -> None:
        with self.channel() as channel:
            channel.queue_delete(queue)

    def delete_family(self, queue: str) -> None:
        """Deletes a work queue and all that the daemon declares for it."""
        if not queue.endswith(".ordered") and self.exists(f"{queue}.ordered"):
            self.delete_family(f"{queue}.ordered")
            self.delete(f"{queue}.waiting")
            self.delete(f"{queue}.parked")
            self.delete(f"{queue}.dead.sequencer")
        with self.channel() as channel:
            for level in reversed(DELAY_LEVELS):
                channel.queue_delete(f"{queue}.delay.{level}")
                channel.exchange_delete(f"{queue}.delay.{level}")
            for number in OVERFLOW_NUMBERS:
                channel.queue_delete(f"{queue}.delay.overflow.{number}")
            for name in ("filter", "return"):
                channel.exchange_delete(f"{queue}.delay.{name}")
            channel.queue_delete(queue)
            channel.queue_delete(f"{queue}.dead")

    def _counts(self, queue: str) -> tuple[int, int] | None:
        try:
            with self.channel() as channel:
                declared = channel.queue_declare(queue, passive=True).method
        except ChannelClosedByBroker as closed:
            if closed.reply_code == NOT_FOUND:
                return None
            raise
        return declared.message_count or 0, declared.consumer_count or 0
