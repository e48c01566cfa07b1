"""The queues of a Celery app, and which of them each task is sent to."""

import re
from typing import Any

from celery.utils.text import str_to_list
from kombu.common import Broadcast


def select_work_queues(app: Any, wanted: str | None, unwanted: str | None) -> list[str]:
    """Selects the app's queues, and those that its tasks, routes and schedule are sent to.

    `wanted` and `unwanted` are the options `--queues` and `--exclude-queues`.
    """
    # With task_create_missing_queues, routing to a queue is what adds it.
    for name in app.tasks:
        queue_of(app, name)
    for entry in app.conf.beat_schedule.values():
        app.amqp.router.route(dict(entry.get("options") or {}), entry["task"])
    queues, left_out = app.amqp.queues, str_to_list(unwanted) or []
    names = [name for name in str_to_list(wanted) or list(queues) if name not in left_out]
    # A broadcast queue belongs to one worker, and has a new name at each start.
    names = [queues[name].name for name in names if not isinstance(queues[name], Broadcast)]
    queues.select(names)
    return names


def queue_of(app: Any, name: str) -> str:
    """Where a task is sent, unless its caller says otherwise."""
    task = app.tasks[name]
    given = {key: getattr(task, key, None) for key in ("queue", "exchange", "routing_key")}
    options = {key: value for key, value in given.items() if value}
    try:
        route = app.amqp.router.route(options, name, (), {}, task)
        return _bound_queue(app, route) or str(route["queue"].name)
    except (LookupError, TypeError, ValueError):
        # A router of the app's own needs the arguments, or the route names only an exchange.
        return str(app.conf.task_default_queue)


def _bound_queue(app: Any, route: dict[str, Any]) -> str | None:
    """Where a route's routing key leads, which need not be the queue that Celery puts beside it."""
    named = route.get("queue") or app.amqp.default_queue
    exchange, key = route.get("exchange"), route.get("routing_key")
    # Celery then sends straight to the queue.
    if not key or (not exchange and getattr(named.exchange, "type", "direct") == "direct"):
        return None
    exchange = exchange or named.exchange
    for queue in (named, *app.amqp.queues.values()):
        for binding in (queue, *queue.bindings):
            if _takes(binding, getattr(exchange, "name", exchange), key):
                return str(queue.name)
    return None


def _takes(binding: Any, exchange: str, key: str) -> bool:
    if binding.exchange is None or binding.exchange.name != exchange:
        return False
    if binding.exchange.type != "topic":
        return bool(binding.exchange.type == "fanout" or binding.routing_key == key)
    wild = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    words = (wild.get(word, re.escape(f".{word}")) for word in binding.routing_key.split("."))
    return re.fullmatch("".join(words), f".{key}") is not None
