"""Dramatiq on a quorum queue, with no middleware but retries."""

# The linters run without the peers installed.
# mypy: disable-error-code="import-not-found"

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import Retries

from benches.workers import peer_job

broker = RabbitmqBroker(url=peer_job.AMQP_URL, middleware=[Retries()])
# Dramatiq has no setting for a queue's type.
broker._build_queue_arguments = lambda _queue: {"x-queue-type": "quorum"}
dramatiq.set_broker(broker)


def work(job: peer_job.Work) -> None:
    peer_job.run(job, requeue=actor.send)


actor = dramatiq.actor(work, queue_name=peer_job.QUEUE)
