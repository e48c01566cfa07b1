"""A broker with all the middleware that Dramatiq ships, and Sentry's."""

import logging
import os
import time
from contextlib import suppress

import dramatiq
import sentry_sdk
from dramatiq import middleware
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware.prometheus import Prometheus
from dramatiq.rate_limits.backends import RedisBackend as Barriers
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from compared import forks, sentry
from compared.witness import LogWitness, Witness, record


class Meddler(dramatiq.Middleware):
    """Does what a message's option `meddle` asks for."""

    forks = (forks.of_middleware,)

    def before_process_message(self, broker, message):
        how = message.options.get("meddle", "")
        if "fail" in how:
            message.fail()
        if "skip" in how:
            raise middleware.SkipMessage("skipped")
        if "raise" in how:
            raise ValueError("a broken hook")
        if "refuse" in how:
            raise middleware.MiddlewareError("refused")

    def before_worker_shutdown(self, broker, worker):
        """As this middleware is the last, ShutdownNotifications has had its turn."""
        record("notified")

    def after_ack(self, broker, message):
        """Sentry holds spans back for a while, and the test must know that it has them all."""
        sentry_sdk.flush()

    after_nack = after_ack


class SlowToEnd(dramatiq.Middleware):
    def after_worker_shutdown(self, broker, worker):
        # Only one process is slow, so that the other shows an ordinary end.
        with suppress(FileExistsError):
            os.mkdir("slow")
            time.sleep(2.5)
            record("ended slowly")


sentry.set_up()
logging.getLogger().addHandler(LogWitness(logging.WARNING))
results = RedisBackend(url=os.environ["APP_REDIS"], namespace=os.environ["APP_PREFIX"])
broker = RabbitmqBroker(
    url=os.environ["APP_BROKER"],
    middleware=[
        SlowToEnd(),
        Witness(),
        Prometheus(),
        middleware.AgeLimit(),
        middleware.TimeLimit(interval=50),
        middleware.ShutdownNotifications(),
        middleware.Callbacks(),
        middleware.Pipelines(),
        middleware.Retries(max_retries=1, min_backoff=10, max_backoff=1000),
        middleware.AsyncIO(),
        middleware.CurrentMessage(),
        middleware.GroupCallbacks(Barriers(url=os.environ["APP_REDIS"]), barrier_ttl=60_000),
        Results(backend=results, store_results=True),
        Meddler(),
    ],
)
dramatiq.set_broker(broker)
