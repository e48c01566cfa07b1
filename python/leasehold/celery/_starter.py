"""The config for a Celery app."""

import argparse
import math
import os
import sys
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from celery.app.defaults import DEFAULTS
from celery.concurrency import ALIASES
from celery.utils.text import str_to_list
from celery.utils.time import rate
from kombu.common import Broadcast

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
from leasehold._timeouts import GRACE, timeout_for
from leasehold.celery._limits import TIMEOUT
from leasehold.celery._options import POOLS, SHARED_POOLS, as_words, worker_arguments
from leasehold.celery._queues import queue_of, select_work_queues
from leasehold.celery._settings import advice_on

# The most deliveries that AMQP lets the daemon hold.
MAX_PREFETCH = 65_535
_TLS_FILES = {"ca_certs": "ca_file", "certfile": "cert_file", "keyfile": "key_file"}


def starter(app: Any, options: argparse.Namespace) -> list[Table]:
    app.loader.init_worker()
    for module in str_to_list(options.include) or []:
        app.loader.import_task_module(module)
    app.finalize()
    conf = app.conf
    queues = select_work_queues(app, options.queues, options.exclude_queues)
    _warn_of_differences(app)
    # Protocol 1 has in its body what protocol 2 has in its headers.
    part = "payload" if conf.task_protocol == 1 else "headers"
    pool = options.pool or _pool_of(conf)
    concurrency = 1 if pool == "solo" else _concurrency(options.concurrency, conf)
    own_limit = options.time_limit or conf.task_time_limit
    # Celery's worker lets every running task finish before it exits.
    limits = [task.time_limit or task.soft_time_limit or 0 for task in app.tasks.values()]
    queue_keys = [
        Key("answer", False, "Celery's result backend answers the caller."),
        _prefetch(conf, options, concurrency),
    ]
    return [
        _broker(app),
        *_redis(app),
        shutdown_table(_timeout(max(own_limit or 0, 0, *limits)) or f"{TIMEOUT // 60}m"),
        Table(("handlers", "celery"), _handler(conf, options, pool, concurrency)),
        Table(("defaults",), _defaults(part), "For every job, unless it has the key itself."),
        *(queue_table(queue, f"${{{part}.task}}", *queue_keys) for queue in queues),
        *_jobs(app, queues, own_limit),
    ]


def _warn(sentence: str) -> None:
    print(f"Note: {sentence}", file=sys.stderr)


def _warn_of_differences(app: Any) -> None:
    for sentence in advice_on(app.conf):
        _warn(sentence)
    for queue in app.amqp.queues.values():
        if isinstance(queue, Broadcast):
            _warn(
                f"the broadcast queue {queue.alias} is not consumed. Keep a Celery worker for it."
            )


def _pool_of(conf: Any) -> str:
    given = conf.worker_pool
    path = given if isinstance(given, str) else f"{given.__module__}:{given.__name__}"
    for name in POOLS:
        if path in (name, ALIASES[name], ALIASES[name].replace(":", ".")):
            return name
    _warn(f"worker_pool is not carried over, as {path} is not one of Celery's. It is now prefork.")
    return "prefork"


def _concurrency(given: int | None, conf: Any) -> int:
    # A setting that comes from a variable is text.
    setting = str(given or conf.worker_concurrency)
    return (int(setting) if setting.isdecimal() else 0) or os.cpu_count() or 1


def _handler(conf: Any, options: argparse.Namespace, pool: str, concurrency: int) -> list[Key]:
    arguments = worker_arguments(options) | {"pool": pool}
    if pool not in SHARED_POOLS:
        del arguments["pool"]
    command = [options.python, "-m", "leasehold.celery", options.app, *as_words(arguments)]
    keys = [Key("kind", "process"), Key("command", command)]
    about = "Tasks at once in one replica, as `--concurrency` was."
    if pool in SHARED_POOLS:
        monitor = Key("monitor", "child", "One process runs the tasks and answers remote control.")
        return [*keys, Key("in_flight", concurrency, about), monitor]
    keys.append(Key("processes", concurrency, about))
    # Celery replaces only the processes of a prefork pool.
    if pool != "solo":
        max_tasks = options.max_tasks_per_child or conf.worker_max_tasks_per_child
        kibibytes = options.max_memory_per_child or conf.worker_max_memory_per_child
        keys.append(Key("max_jobs", int(max_tasks) if max_tasks else None))
        keys.append(Key("max_memory", f"{max(int(kibibytes), 4096)}KiB" if kibibytes else None))
    return keys


def _prefetch(conf: Any, options: argparse.Namespace, concurrency: int) -> Key:
    """An app that has kept Celery's default gets ours, which follows the work."""
    given = options.prefetch_multiplier
    multiplier = int(conf.worker_prefetch_multiplier if given is None else given)
    if conf.get("worker_disable_prefetch"):
        multiplier = 1
    is_own = multiplier not in (0, DEFAULTS["worker_prefetch_multiplier"])
    count = min(multiplier * concurrency, MAX_PREFETCH) if is_own else None
    return Key("prefetch", count, "The concurrency times worker_prefetch_multiplier.")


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


def _jobs(app: Any, queues: list[str], own_limit: float | None) -> list[Table]:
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
        keys = [Key("queue", queue), Key("timeout", _timeout(own_limit))]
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
    return f"{timeout_for(limit)}s"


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
    return amqp_table(nodes, _tls_files("the broker", first.ssl))


def _tls_files(server: str, given: object) -> dict[str, str]:
    """`given` has the options of Python's `ssl`, which for Redis begin with `ssl_`."""
    options = given.items() if isinstance(given, dict) else ()
    files = {}
    for key, value in options:
        name = key.removeprefix("ssl_")
        if name in _TLS_FILES and value:
            files[_TLS_FILES[name]] = str(value)
        elif name == "cert_reqs" and str(value).upper() in ("2", "REQUIRED", "CERT_REQUIRED"):
            continue
        elif name not in _TLS_FILES:
            _warn(
                f"the option {key} of {server} is not carried over. leasehold always verifies the "
                "certificate and its name, so name a private authority's file in tls.ca_file."
            )
    return files


def _redis(app: Any) -> list[Table]:
    backend = urlsplit(str(app.backend_cls or app.conf.result_backend))
    if backend.scheme == "sentinel":
        _warn("Redis Sentinel is not carried over. For locks, set it up as docs/redis.md shows.")
    if backend.scheme not in ("redis", "rediss") or not backend.hostname:
        return []
    about = "For locks and state. This is the app's result backend; any Redis 7 will do."
    # Celery takes each of these from the URL, from its query, or else from a setting.
    query, conf = dict(parse_qsl(backend.query)), app.conf
    user = unquote(backend.username or "") or query.get("username") or conf.redis_username
    password = unquote(backend.password or "") or query.get("password") or conf.redis_password
    port = backend.port or conf.redis_port or 6379
    database = backend.path.strip("/") or query.get("db") or conf.redis_db or 0
    tls = (conf.redis_backend_use_ssl or {}) | {
        name: value for name, value in query.items() if name.startswith("ssl_")
    }
    url = url_without_password(
        "rediss" if tls else backend.scheme, user, backend.hostname, port, str(database)
    )
    files = Key("tls", _tls_files("Redis", tls) or None)
    return [Table(("redis",), [Key("url", url, about), password_key("redis", password), files])]
