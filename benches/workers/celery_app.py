"""Celery with late acks, and with no results, events or remote control."""

from celery import Celery, signals
from celery.worker.consumer import Consumer
from kombu import Queue

from benches.workers import peer_job

# On a quorum queue this step declares a ladder of delay queues at each start. No job is delayed.
Consumer.Blueprint.default_steps.remove("celery.worker.consumer.delayed_delivery:DelayedDelivery")

app = Celery(broker=peer_job.AMQP_URL)
app.conf.update(
    task_queues=[Queue(peer_job.QUEUE, queue_arguments={"x-queue-type": "quorum"})],
    task_default_queue=peer_job.QUEUE,
    task_acks_late=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
    worker_disable_rate_limits=True,
)


def wake_often(sender: Consumer, **_: object) -> None:
    """An idle worker sees SIGTERM only at its next timer, which can be ten seconds away."""
    sender.timer.call_repeatedly(0.2, lambda: None)


def work(job: peer_job.Work) -> None:
    peer_job.run(job, requeue=task.delay)


signals.worker_ready.connect(wake_often)
task = app.task(work, name="work", lazy=False)
