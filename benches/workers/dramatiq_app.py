"""Dramatiq on a quorum queue, with no middleware but retries."""

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import Retries

from benches.workers import peer_job

broker = RabbitmqBroker(url=peer_job.AMQP_URL, middleware=[Retries()])
# Dramatiq has no setting for a queue's type.
broker._build_queue_arguments = lambda _queue: {"x-queue-type": "quorum"}  # type: ignore[method-assign]
dramatiq.set_broker(broker)


def work(job: peer_job.Work) -> None:
    peer_job.run(job, requeue=actor.send)


actor = dramatiq.actor(queue_name=peer_job.QUEUE)(work)
