"""The config for Dramatiq's actors."""

import os
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.common import dq_name
from dramatiq.middleware import TimeLimit

from leasehold._starter import (
    AmqpNode,
    JobNames,
    Key,
    Table,
    amqp_table,
    queue_table,
    shutdown_table,
)
from leasehold._timeouts import timeout_for

# The defaults of `dramatiq`; the limit is in milliseconds.
THREADS = 8
TIME_LIMIT = 600_000
DRAIN = "10m"


def starter(broker: RabbitmqBroker, command: list[str]) -> list[Table]:
    # Templates read only JSON. With another encoder, each queue is one job.
    is_json = isinstance(dramatiq.get_encoder(), dramatiq.JSONEncoder)
    queues = sorted(broker.get_declared_queues())
    processes = os.cpu_count() or 1
    limits = (each.time_limit for each in broker.middleware if isinstance(each, TimeLimit))
    handler = [
        Key("kind", "process"),
        Key("command", command),
        Key("processes", processes),
        Key("in_flight", THREADS, "Each process runs so many threads."),
    ]
    defaults = [
        Key("handler", "dramatiq"),
        Key(
            "id",
            "${payload.message_id}:${payload.options.retries ?? '0'}" if is_json else None,
            "A retry keeps the message's id, but is a job of its own.",
        ),
        Key("remember", "0s", 'With "1h" and Redis, a message that is sent twice runs once.'),
        Key("timeout", _timeout(next(limits, TIME_LIMIT))),
        Key("retry", {"attempts": 3}, "For crashes and timeouts. Dramatiq retries exceptions."),
    ]
    nodes = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
    return [
        amqp_table([_node(node) for node in nodes]),
        shutdown_table(DRAIN),
        Table(("handlers", "dramatiq"), handler),
        Table(("defaults",), defaults, "For every job, unless it has the key itself."),
        *(queue_table(queue, "${payload.actor_name}" if is_json else None) for queue in queues),
        *(queue_table(dq_name(queue), None) for queue in queues),
        *_jobs(broker.actors if is_json else {}, queues),
    ]


def _jobs(actors: dict[str, Any], queues: list[str]) -> list[Table]:
    names = JobNames(actors)
    hint = (
        "To lock an actor by an argument, given by name or by position, add to its job:\n"
        '  write = ["account:${payload.kwargs.account ?? payload.args[0]}"]\n'
        'If the actor changes state, add `remember = "1h"` too.'
    )
    jobs: list[Table] = []
    for name, actor in sorted(actors.items()):
        limit = actor.options.get("time_limit")
        timeout = Key("timeout", _timeout(limit) if limit else None)
        keys = [Key("queue", actor.queue_name), Key("type", name), timeout]
        jobs.append(Table(("jobs", names.of_task(name)), keys, "" if jobs else hint))
    for queue in queues:
        for suffix, source, about in (
            ("other", queue, "Every other actor of the queue."),
            ("delayed", dq_name(queue), "Moves each delayed message to the queue when it is due."),
        ):
            name = names.like(f"{queue}_{suffix}")
            jobs.append(Table(("jobs", name), [Key("queue", source)], about))
    return jobs


def _timeout(milliseconds: float) -> str:
    return f"{timeout_for(milliseconds / 1000)}s"


def _node(node: Any) -> AmqpNode:
    login = node.credentials.username, node.credentials.password
    return AmqpNode(bool(node.ssl_options), *login, node.host, node.port, node.virtual_host)
