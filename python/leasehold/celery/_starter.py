"""The config for a Celery app."""

import math
import os
import sys
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from celery.utils.time import rate

from leasehold._starter import (
    AmqpNode,
    JobNames,
    Key,
    Table,
    amqp_table,
    password_key,
    queue_table,
    shutdown_table,
    url_without_password,
)
from leasehold.celery._queues import queue_of, work_queues

# As long as RabbitMQ's default consumer_timeout safely allows, in seconds.
TIMEOUT = 24 * 60
# For a task to report that it has met its own time limit.
GRACE = 30
# The most that a job can have.
LONGEST = 30 * 24 * 3600


def starter(app: Any, command: list[str]) -> list[Table]:
    app.loader.init_worker()
    app.finalize()
    conf = app.conf
    queues = [queue.name for queue in work_queues(app)]
    # Protocol 1 has in its body what protocol 2 has in its headers.
    part = "payload" if conf.task_protocol == 1 else "headers"
    processes = conf.worker_concurrency if isinstance(conf.worker_concurrency, int) else None
    processes = processes or os.cpu_count() or 1
    handler = [
        Key("kind", "process"),
        Key("command", command),
        Key("processes", processes, "Tasks at once in one replica, as `--concurrency` was."),
        Key("max_jobs", conf.worker_max_tasks_per_child or None),
    ]
    # Celery's worker lets every running task finish before it exits.
    limits = [task.time_limit or task.soft_time_limit or 0 for task in app.tasks.values()]
    answer = Key("answer", False, "Celery's result backend answers the caller.")
    return [
        _broker(app),
        *_redis(app),
        *([Table(("pool",), [Key("concurrency", processes)])] if processes > 64 else []),
        shutdown_table(_timeout(max(conf.task_time_limit or 0, 0, *limits)) or f"{TIMEOUT // 60}m"),
        Table(("handlers", "celery"), handler),
        Table(("defaults",), _defaults(part), "For every job, unless it has the key itself."),
        *(queue_table(queue, f"${{{part}.task}}", answer) for queue in queues),
        *_jobs(app, queues),
    ]


def _defaults(part: str) -> list[Key]:
    id = (
        f"${{{part}.id ?? properties.message_id}}:${{{part}.retries ?? '0'}}"
        ":${headers.replaced_task_nesting ?? '0'}"
    )
    return [
        Key("handler", "celery"),
        Key("id", id, "A retry and a replacement keep the task's id, but are jobs of their own."),
        Key("remember", "0s", 'With "1h" and Redis, a task that is sent twice runs once.'),
        Key("run_at", f"${{{part}.eta}}"),
        Key("timeout", f"{TIMEOUT // 60}m"),
        Key("retry", {"attempts": 3}, "For crashes and timeouts. Celery retries exceptions."),
    ]


def _jobs(app: Any, queues: list[str]) -> list[Table]:
    tasks = sorted(name for name in app.tasks if not name.startswith("celery."))
    names = JobNames(tasks)
    hint = (
        "To lock a task by an argument, given by name or by position, add to its job:\n"
        '  write = ["account:${payload[1].account ?? payload[0][0]}"]\n'
        'If the task changes state, add `remember = "1h"` too.'
    )
    jobs: list[Table] = []
    for name in tasks:
        if (queue := queue_of(app, name)) in queues:
            keys = [Key("queue", queue), Key("type", name), *_limits(app, app.tasks[name])]
            jobs.append(Table(("jobs", names.of_task(name)), keys, "" if jobs else hint))
    for queue in queues:
        about = "Every other task of the queue, Celery's own included."
        keys = [Key("queue", queue), Key("timeout", _timeout(app.conf.task_time_limit))]
        jobs.append(Table(("jobs", names.like(f"{queue}_other")), keys, about))
    return jobs


def _limits(app: Any, task: Any) -> list[Key]:
    per_second = 0 if app.conf.worker_disable_rate_limits else rate(task.rate_limit)
    about = "The task's rate_limit, which now counts for all replicas together. It needs Redis."
    return [
        Key("timeout", _timeout(task.time_limit or task.soft_time_limit)),
        Key("limit", {"rate": _rate(per_second)} if per_second else None, about),
    ]


def _timeout(limit: float | None) -> str | None:
    if not limit or limit + GRACE <= TIMEOUT:
        return None
    return f"{math.ceil(min(limit + GRACE, LONGEST))}s"


def _rate(per_second: float) -> str:
    for unit, seconds in (("s", 1), ("m", 60), ("h", 3600)):
        if math.isclose(starts := per_second * seconds, round(starts)):
            return f"{round(starts)}/{unit}"
    return f"1/{math.ceil(1e6 / per_second)}us"


def _broker(app: Any) -> Table:
    first = app.connection_for_read()
    if first.transport.driver_type != "amqp":
        sys.exit(f"the app's broker is {first.transport_cls}, and leasehold needs RabbitMQ")
    nodes = []
    for node in [first.clone(hostname=url) for url in first.alt] or [first]:
        info, secure = node.info(), bool(node.ssl) or node.transport_cls == "amqps"
        port = node.port or (5671 if secure else 5672)
        login = info["userid"], info["password"]
        nodes.append(AmqpNode(secure, *login, info["hostname"], port, info["virtual_host"]))
    files = first.ssl if isinstance(first.ssl, dict) else {}
    names = {"ca_certs": "ca_file", "certfile": "cert_file", "keyfile": "key_file"}
    return amqp_table(nodes, {names[key]: str(files[key]) for key in names if files.get(key)})


def _redis(app: Any) -> list[Table]:
    backend = urlsplit(str(app.backend_cls or app.conf.result_backend))
    if backend.scheme not in ("redis", "rediss") or not backend.hostname:
        return []
    about = "For locks and state. This is the app's result backend; any Redis 7 will do."
    # Celery takes each of these from the URL, from its query, or else from a setting.
    query, conf = dict(parse_qsl(backend.query)), app.conf
    user = unquote(backend.username or "") or query.get("username") or conf.redis_username
    password = unquote(backend.password or "") or query.get("password") or conf.redis_password
    port = backend.port or conf.redis_port or 6379
    database = backend.path.strip("/") or query.get("db") or conf.redis_db or 0
    url = url_without_password(backend.scheme, user, backend.hostname, port, str(database))
    return [Table(("redis",), [Key("url", url, about), password_key("redis", password)])]
