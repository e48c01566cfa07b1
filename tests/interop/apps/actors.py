"""Dramatiq actors. Only `deposit` knows of leasehold."""

import os
import time
from contextlib import suppress
from functools import partial

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import GroupCallbacks, MiddlewareError, TimeLimitExceeded
from dramatiq.rate_limits.backends import RedisBackend as Barriers
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

import leasehold


def note(name, text):
    with open(f"{name}.notes", "a") as file:
        file.write(f"{text}\n")


class Witness(dramatiq.Middleware):
    def after_process_boot(self, broker):
        note("middleware", "process_boot")

    def after_worker_boot(self, broker, worker):
        note("middleware", "worker_boot")

    def before_process_message(self, broker, message):
        note(message.message_id, "process")

    def before_enqueue(self, broker, message, delay):
        if message.options.get("refuse_to_send"):
            raise MiddlewareError("refused by the app")

    def after_process_message(self, broker, message, *, result=None, exception=None):
        if message.options.get("break_a_hook"):
            raise ValueError("a hook that sends nothing has failed")
        if message.options.get("send_from_a_hook"):
            broker.enqueue(record.message("hook").copy(options={"refuse_to_send": True}))

    def after_ack(self, broker, message):
        note(message.message_id, "ack")

    def after_nack(self, broker, message):
        note(message.message_id, "nack")


results = RedisBackend(url=os.environ["APP_REDIS"], namespace=os.environ["APP_PREFIX"])
broker = RabbitmqBroker(url=os.environ["APP_BROKER"])
broker.add_middleware(Results(backend=results, store_results=True))
broker.add_middleware(GroupCallbacks(Barriers(url=os.environ["APP_REDIS"]), barrier_ttl=60_000))
broker.add_middleware(Witness())
dramatiq.set_broker(broker)
actor = partial(dramatiq.actor, queue_name=os.environ["APP_QUEUE"], min_backoff=50, max_retries=2)


@actor
def add(a, b):
    print("adding", end="")
    return a + b


@actor
def now():
    return time.time()


@actor
def record(to):
    note(to, "ran")


@actor
def fails_once(to):
    is_first = not os.path.exists(f"{to}.notes")
    note(to, "ran")
    if is_first:
        raise ValueError("the first run fails")
    return "second time"


@actor
def does_without_its_message():
    with suppress(MiddlewareError):
        broker.enqueue(record.message("optional").copy(options={"refuse_to_send": True}))


@actor
def fail(why):
    raise ValueError(why)


@actor
def tidies_up():
    try:
        while True:
            time.sleep(0.05)
    except TimeLimitExceeded:
        return "tidied"


def outlast(seconds):
    time.sleep(seconds)
    return "finished"


actor(outlast)
actor(outlast, actor_name="outlast_with_limit", time_limit=60_000)


@actor
def deposit(account, amount, fail_first=False):
    job = leasehold.current()
    [key] = job.keys.write
    job.state[key] = (job.state[key] or 0) + amount
    if fail_first and job.id.endswith(":0"):
        raise ValueError("the first try fails")


@actor
def sends_follow_ups():
    job = leasehold.current()
    job.enqueue("record", ["by-job"])
    job.enqueue(record.message("by-message"))
