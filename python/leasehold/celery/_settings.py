"""Which of an app's settings have no effect under leasehold, and what to do in their place."""

from typing import Any

from celery.app.defaults import DEFAULTS

_DRAIN = "Running tasks get the config's shutdown.drain to finish."
_NO_FORK = "leasehold starts each process afresh, and notices at once when one ends."
_DEATHS = "A task whose process dies runs again, as often as its job's retry.attempts allows."

ADVICE = {
    "task_reject_on_worker_lost": _DEATHS,
    "task_retry_on_worker_lost": f"{_DEATHS} Only after that is it retried as Celery would.",
    "worker_autoscaler": "A replica has a fixed number of processes. Scale the replicas instead.",
    "worker_cancel_long_running_tasks_on_connection_loss": (
        "A task goes on when the connection drops, and is acked when its message comes again."
    ),
    "worker_consumer": "Your class runs in the monitor, and is given no tasks.",
    "worker_deduplicate_successful_tasks": 'Give the jobs remember = "1h", and Redis.',
    "worker_direct": "No queue is made for a single replica. Give such tasks a queue of their own.",
    "worker_enable_prefetch_count_reduction": "Set the queue's prefetch, which follows the work.",
    "worker_enable_soft_shutdown_on_idle": _DRAIN,
    "worker_eta_task_limit": "Tasks wait for their time in the broker, so they need no limit.",
    "worker_lost_wait": _NO_FORK,
    "worker_pool_putlocks": "A process is given a task only when it has room for it.",
    "worker_pool_restarts": "Restart the replicas to load new code.",
    "worker_pool_start_method": _NO_FORK,
    "worker_proc_alive_timeout": _NO_FORK,
    "worker_soft_shutdown_timeout": _DRAIN,
}

# `init` carries these over, or Celery's own code reads them in the children or in the monitor.
_HONOURED_WORKER_SETTINGS = """
    agent concurrency detect_quorum_queues disable_prefetch disable_rate_limits
    enable_remote_control hijack_root_logger log_color log_datefmt log_format max_memory_per_child
    max_tasks_per_child pool prefetch_multiplier redirect_stdouts redirect_stdouts_level
    send_task_events state_db task_log_datefmt task_log_format timer timer_precision
"""


def advice_on(conf: Any) -> list[str]:
    """A sentence for each setting that the app has changed and that may have no effect."""
    honoured = {f"worker_{name}" for name in _HONOURED_WORKER_SETTINGS.split()}
    unknown = "It is newer than this version of leasehold, so check that it has its effect."
    newer = (name for name in DEFAULTS if name.startswith("worker_") and name not in honoured)
    advice = dict.fromkeys(newer, unknown) | ADVICE
    changed = (name for name in advice if name in DEFAULTS and conf[name] != DEFAULTS[name])
    return [f"{name} is not carried over. {advice[name]}" for name in sorted(changed)]


def override(conf: Any, name: str, value: object) -> None:
    """Sets a setting also under the app's namespace, such as `CELERY_`, which is read first."""
    for key in conf._to_keys(name):
        conf[key] = value
