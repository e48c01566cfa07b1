"""Each of Celery's signals: who sends it, with what, in which process and in which order."""

from functools import partial

from celery_comparison.app.extensions import SIGNALS
from celery_comparison.probes.endings import PAST

# These are not sent by a worker, so both must leave them out.
NOT_OF_A_WORKER = {"beat_init", "beat_embedded_init", "user_preload_options"}
OF_EVENTLET = [name for name in SIGNALS if name.startswith("eventlet_")]
# A receiver of this one changes the worker's logging, so it has a worker of its own.
OF_PREFORK = [name for name in SIGNALS if name not in (*OF_EVENTLET, "setup_logging")]

# The task and the options that cause a signal, and the signal that then comes last.
CAUSES = {
    "return": ("returns", {}, "task_postrun"),
    "raise": ("raises", {}, "task_postrun"),
    "retry": ("retries_once", {}, "task_success"),
    "send": ("sends", {}, "task_postrun"),
    "broken hook": ("has_a_broken_hook", {}, "task_internal_error"),
    "expiry": ("returns", {"headers": {"expires": PAST}}, "task_revoked"),
    "unknown task": ("is_not_registered", {}, "task_unknown"),
    "refused content": ("returns", {"serializer": "pickle"}, "task_rejected"),
}


def around_a_task(task, options, last, worker):
    task_id = worker.send(task, **options)
    worker.wait(lambda: last in worker.record.names("signal", task_id))
    # A retry may begin in one process before its first try has ended in another.
    arrange = sorted if task == "retries_once" else list
    return lambda: {"order": arrange(worker.record.names("signal", task_id))}


def one_signal(name, worker):
    if name == "heartbeat_sent":
        worker.wait(lambda: name in worker.record.names("signal"))

    def seen():
        notes = [it for it in _signals(worker) if it["name"] == name]
        return {
            "sent in": sorted({_place(worker, it["pid"]) for it in notes}),
            "sender": sorted({it["sender"] for it in notes}),
            "keywords": sorted({" ".join(it["keywords"]) for it in notes}),
        }

    return seen


def order(at_shutdown, worker):
    """Gives the order in each kind of process. Processes of one kind must agree."""

    def seen():
        by_process = {}
        for note in _signals(worker):
            name = note["name"]
            recurs = note["id"] or name in ("heartbeat_sent", "eventlet_pool_apply")
            if not recurs and ("shut" in name) == at_shutdown:
                by_process.setdefault(note["pid"], []).append(name)
        orders = {"a task's process": set(), "another process": set()}
        for pid, names in by_process.items():
            orders[_place(worker, pid)].add(" ".join(names))
        return {place: sorted(found) for place, found in orders.items()}

    return seen


def _signals(worker):
    return [it for it in worker.record.all_notes if it["kind"] == "signal"]


def _place(worker, pid):
    """This needs the probe `processes.pool`, which runs a task in every process that can."""
    runs_tasks = {it["pid"] for it in worker.record.all_notes if it["kind"] == "meeting"}
    return "a task's process" if pid in runs_tasks else "another process"


def each(names):
    return {f"signal {name}": partial(one_signal, name) for name in names}


AROUND_TASKS = {f"signals of {name}": partial(around_a_task, *it) for name, it in CAUSES.items()}
ORDER = {"signals at start-up": partial(order, False), "signals at shutdown": partial(order, True)}
