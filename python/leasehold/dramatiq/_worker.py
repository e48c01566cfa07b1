"""The worker and the threads that middleware is told of, from their start to their end."""

import threading
from collections import defaultdict
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.worker import WorkerThread

from leasehold import _django
from leasehold._channel import Channel
from leasehold._declaring import declare_until_done
from leasehold._job_queue import JobQueue
from leasehold._threads import exit_on_error
from leasehold.dramatiq._django import BrokerWithTransactions
from leasehold.dramatiq._runner import Runner
from leasehold.dramatiq._sending import watch_middleware, watch_sending
from leasehold.dramatiq._shutdown import ShutdownNotifier


class Worker(dramatiq.Worker):
    """One process of what `dramatiq` would be, less its consumers."""

    def __init__(self, broker: RabbitmqBroker, channel: Channel, threads: int) -> None:
        super().__init__(broker, worker_threads=threads)
        self._rabbitmq, self._channel = broker, channel
        self._queue, self._notifier = JobQueue(channel, threads), ShutdownNotifier(broker)
        self._threads = [
            _Thread(broker, channel, self._queue, self._notifier) for _ in range(threads)
        ]

    def start(self) -> None:
        watch_sending(self.broker)
        declare_until_done(self._declare)
        self.broker.emit_before("worker_boot", self)
        for thread in self._threads:
            thread.start()
            self.workers.append(thread)
        self.broker.emit_after("worker_boot", self)
        # Those hooks may have added middleware, which must be watched from the first job on.
        watch_middleware(self.broker)
        self._notifier.install()
        for thread in self._threads:
            thread.may_serve.set()

    def join(self) -> None:
        """Gives jobs to the threads, until the daemon has no more for this process."""
        # With one thread there is no other job to spare, and TERM stops an actor sooner.
        self._channel.ask_for_notices(stop=len(self._threads) > 1)
        self._channel.read(self._queue.put, self._take_notice)
        self._queue.close()
        for thread in self._threads:
            thread.has_served.wait()

    def _take_notice(self, name: str, value: str) -> None:
        if name == "drain":
            self._notifier.shutdown()
        self._queue.take_notice(name, value)

    def pause(self) -> None:
        """Does nothing, as a job that waited here would hold its keys and use up its timeout."""

    def _declare(self) -> None:
        for queue in self._rabbitmq.get_declared_queues():
            self._rabbitmq.declare_queue(queue, ensure=True)
        # Nothing would answer its heartbeats.
        del self._rabbitmq.connection


class _Thread(WorkerThread):
    """Takes its messages from the daemon."""

    def __init__(
        self, broker: RabbitmqBroker, channel: Channel, queue: JobQueue, notifier: ShutdownNotifier
    ) -> None:
        runner: Any = Runner(broker, channel, notifier, self.process_message)
        consumers: Any = defaultdict(lambda: runner)
        super().__init__(broker=broker, consumers=consumers, work_queue=runner, worker_timeout=0)
        self._queue, self._runner = queue, runner
        self.may_serve, self.has_served = threading.Event(), threading.Event()
        self._may_end = threading.Event()

    def run(self) -> None:
        exit_on_error(self._serve)

    def _serve(self) -> None:
        self.running = True
        self.broker.emit_after("worker_thread_boot", self)
        self.may_serve.wait()
        if _django.is_configured():
            self.broker = BrokerWithTransactions(self.broker)  # type: ignore[assignment]
        self._queue.serve(self._runner.handle)
        self.has_served.set()
        # Middleware hears of the worker's shutdown before that of its threads.
        self._may_end.wait()
        self.broker.emit_before("worker_thread_shutdown", self)

    def stop(self) -> None:
        super().stop()
        self._may_end.set()
