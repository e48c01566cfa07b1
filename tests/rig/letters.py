"""Dead letters as the first release leaves them, and a look at them that passes leasehold by."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import pika

from rig.rig import Rig
from rig.waiting import wait_for

ERRORS = ["bank timeout", "no such account", "KeyError: 'amount'"]
START = datetime(2025, 1, 1, tzinfo=UTC)


def died_at(number: int) -> str:
    time = START + timedelta(milliseconds=100 * number)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def bury(rig: Rig, numbers: Iterable[int], padding: int = 0) -> None:
    """Letter n has the id `j<n>`, the payload `{"n": n}` and the error `ERRORS[n % 3]`."""
    if not rig.amqp.exists(rig.dead_queue):
        rig.amqp.declare(rig.dead_queue, delivery_limit=1_000_000_000)
    with rig.amqp.channel() as channel:
        channel.tx_select()
        for number in numbers:
            headers = {
                "leasehold-reason": "exhausted",
                "leasehold-error": ERRORS[number % 3],
                "leasehold-attempts": 3,
                "leasehold-died-at": died_at(number),
                "leasehold-dead-job": "work",
                "leasehold-dead-id": f"j{number}",
            }
            basic = pika.BasicProperties(delivery_mode=2, message_id=f"j{number}", headers=headers)
            body = json.dumps({"n": number, "padding": "x" * padding})
            channel.basic_publish("", rig.dead_queue, body, basic)
        channel.tx_commit()


def numbers_in(rig: Rig, queue: str) -> list[int]:
    """The sorted `n` of all messages of a queue that nobody consumes. They stay there."""
    rig.amqp.close()  # pika would raise an earlier channel's 404 again.
    wait_for(f"{queue} to be left alone", lambda: rig.amqp.consumers(queue) == 0)
    count, bodies = rig.amqp.depth(queue), list[bytes]()
    with rig.amqp.channel() as channel:
        channel.basic_qos(prefetch_count=65535)
        channel.basic_consume(queue, lambda _channel, _method, _basic, body: bodies.append(body))

        def has_all() -> bool:
            channel.connection.process_data_events(0.1)
            return len(bodies) >= count

        wait_for(f"{count} messages of {queue}", has_all, every=0)
    wait_for(f"{queue} to have them back", lambda: rig.amqp.depth(queue) >= count)
    return sorted(json.loads(body)["n"] for body in bodies)
