"""Starts one process of the handler, and sends the signals that Celery would send in it."""

import argparse
import os
import signal
from functools import partial
from typing import Any

import billiard
import celery
from celery import signals
from celery.concurrency.base import BasePool
from celery.utils.nodenames import host_format

from leasehold._channel import Channel
from leasehold._job import Job
from leasehold._role import Role, own_role
from leasehold.celery._children import ChildrenPool
from leasehold.celery._monitor import Monitor
from leasehold.celery._options import SHARED_POOLS, worker_arguments
from leasehold.celery._queues import select_work_queues
from leasehold.celery._runner import Runner
from leasehold.celery._sending import send_reliably
from leasehold.celery._settings import override


def work(app: Any, options: argparse.Namespace, channel: Channel) -> None:
    role, has_shared_pool = own_role(), options.pool in SHARED_POOLS
    if role.is_monitor and role.runs_jobs and not has_shared_pool:
        raise SystemExit(f'monitor = "child" needs --pool with one of: {", ".join(SHARED_POOLS)}')
    if role.runs_jobs and not has_shared_pool:
        process = billiard.current_process()
        process.index, process.name = role.child_index, f"ForkPoolWorker-{role.child_index + 1}"
    worker = _make_worker(app, options, role)
    if not role.is_monitor:
        _serve_as_child(worker, channel, options.pool if has_shared_pool else None)
    elif role.runs_jobs:
        runner = Runner(worker, channel, options.pool)
        start_job = partial(_start_in_pool, worker.pool, channel, runner)
        Monitor(worker, channel, start_job, runner.follow_monitor).run()
    else:
        worker.pool.connect(channel, has_shared_pool)
        Monitor(worker, channel).run()


def _make_worker(app: Any, options: argparse.Namespace, role: Role) -> Any:
    """This imports the tasks, sets up Django and logging, and connects to nothing."""
    send_reliably(app.conf)
    override(app.conf, "worker_direct", False)
    arguments = {"loglevel": "WARNING", "hostname": role.node_name} | worker_arguments(options)
    arguments["hostname"] = host_format(arguments["hostname"])
    if not role.is_monitor:
        # Only one process may have that file open.
        override(app.conf, "worker_state_db", None)
        arguments["statedb"] = None
    if role.runs_jobs and options.pool in SHARED_POOLS:
        arguments["concurrency"] = role.in_flight
    else:
        arguments["pool"] = BasePool if role.runs_jobs else ChildrenPool
        arguments["concurrency"] = role.processes
    worker = app.Worker(quiet=True, **arguments)
    if role.is_monitor:
        select_work_queues(app, options.queues, options.exclude_queues)
    return worker


def _serve_as_child(worker: Any, channel: Channel, shared_pool: str | None) -> None:
    # A forked process would have inherited what the receivers of the start-up signals have set up.
    signals.celeryd_after_setup.send(sender=worker.hostname, instance=worker, conf=worker.app.conf)
    if worker.redirect_stdouts and not worker._custom_logging:
        worker.app.log.redirect_stdouts(worker.redirect_stdouts_level)
    runner = Runner(worker, channel, shared_pool)
    if shared_pool:
        worker.pool.start()
        channel.read(partial(_start_in_pool, worker.pool, channel, runner), runner.follow_monitor)
        worker.pool.stop()
    else:
        worker.app.loader.init_worker_process()
        signals.worker_before_create_process.send(sender=worker.pool)
        signals.worker_process_init.send(sender=_process_sender(worker))
        try:
            channel.serve(runner.handle, runner.follow_monitor)
        finally:
            # A process that is stopped for its task gets TERM, which must not end the receivers.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            sender = _process_sender(worker)
            signals.worker_process_shutdown.send(sender=sender, pid=os.getpid(), exitcode=0)
    runner.close()


def _process_sender(worker: Any) -> str | None:
    """The sender of a process's signals, which Celery names only from 5.7 on."""
    return worker.hostname if celery.VERSION >= (5, 7) else None


def _start_in_pool(pool: Any, channel: Channel, runner: Runner, job: Job) -> None:
    # The runner keeps the time limits, so the pool must not.
    pool.apply_async(channel.run, (runner.handle_in_pool, job), callback=lambda _: None, timeout=0)
