"""A chaos run's producer, and the listener for its answers. Both outlast the broker's faults."""

import itertools
import json
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import pika
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPError

from chaos import workload
from chaos.history import History, Job

ANSWERS = "answers"
# A machine that falls this many jobs behind gets a tenth of the rate, so that the run ends on time.
BACKLOG = 200


def stay_connected(
    urls: list[str], stop: threading.Event, work: Callable[[BlockingChannel], None]
) -> None:
    for url in itertools.cycle(urls):
        with (
            suppress(AMQPError, OSError),
            closing(pika.BlockingConnection(pika.URLParameters(url))) as connection,
        ):
            work(connection.channel())
        if stop.wait(0.2):
            return


def produce(
    urls: list[str], seed: int, rate: float, history: History, stop: threading.Event
) -> None:
    """Sends `rate` jobs a second. One that is not confirmed is sent again, if that is safe."""
    sent: dict[str, Job] = {}
    stream = workload.jobs(seed, history.is_ordered, history.is_fair)
    pending = next(stream)
    to_be_answered: set[str] = set()

    def publish(channel: BlockingChannel) -> None:
        nonlocal pending
        channel.confirm_delivery()
        due, pause = time.monotonic(), 0.0
        while not stop.wait(max(due - time.monotonic(), 0)):
            awaited = len(to_be_answered) - len(history.answered)
            kind, payload = pending
            pause += payload.get("load", 1) * (10 if awaited > BACKLOG else 1) / rate
            if not payload.get("burst"):
                due, pause = time.monotonic() + pause, 0.0
            follow_up = payload["follow_up"]["payload"]["id"] if "follow_up" in payload else None
            job = Job(payload["id"], time.monotonic(), False, payload.get("dies"), follow_up)
            job = replace(job, has_id=kind != workload.WITHOUT_ID)
            is_new_job = kind in workload.NOT_DEDUPLICATED
            is_rest_confirmed = True
            if is_new_job and (equal := sent.get(job.id)):
                is_rest_confirmed = equal.confirmed
                sent[job.id] = replace(equal, confirmed=False, equal_messages=2)
            job = sent.setdefault(job.id, job)
            if is_new_job:
                pending = next(stream)
            reply_to = None if payload.get("is_unanswered") else ANSWERS
            if reply_to and not job.dies:
                to_be_answered.add(job.id)
            properties = pika.BasicProperties(delivery_mode=2, type=kind, reply_to=reply_to)
            body = json.dumps(payload)
            channel.basic_publish("", workload.BANK, body, properties, mandatory=True)
            sent[job.id] = replace(job, confirmed=is_rest_confirmed)
            if not is_new_job:
                pending = next(stream)

    stay_connected(urls, stop, publish)
    history.jobs = list(sent.values())


def listen(urls: list[str], history: History, stop: threading.Event) -> None:
    """Notes the runs that the daemons report as done."""

    def consume(channel: BlockingChannel) -> None:
        for method, properties, body in channel.consume(ANSWERS, inactivity_timeout=0.2):
            if method and properties:
                if body and (properties.headers or {})["leasehold-outcome"] == "done":
                    history.answered.setdefault(json.loads(body), time.monotonic())
                channel.basic_ack(method.delivery_tag or 0)
            elif stop.is_set():
                return

    stay_connected(urls, stop, consume)
