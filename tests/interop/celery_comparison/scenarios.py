"""The workers that are started, each with its settings and its probes."""

from celery.app.defaults import DEFAULTS
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_comparison.probes import control, endings, messages, processes, settings, signals
from celery_comparison.probes.settings import named
from celery_comparison.running import Scenario

# With this, an ending has events and signals to compare and to wait for.
WATCHED = {"worker_send_task_events": True, "extensions": ["receivers"], "worker_lost_wait": 1}


def if_known(setting, probes):
    """Leaves out the probes of a setting that is newer than this Celery."""
    return probes if setting in DEFAULTS else {}


# Nothing watches this worker, so leasehold takes its shortest way to each task.
MESSAGES = Scenario(
    lambda rig: {
        "worker_concurrency": 2,
        "accept_content": ["json", "pickle", "msgpack"],
        "timezone": "Asia/Tokyo",
    },
    [
        {
            **messages.PROBES,
            **messages.OTHER_PROBES,
            **named("worker_send_task_events", settings.no_events),
        }
    ],
)

ENDINGS = Scenario(
    lambda rig: {**WATCHED, "worker_concurrency": 4},
    [
        endings.probes(endings.IN_THE_TASK | endings.BEFORE_THE_START),
        endings.probes(endings.DEATHS | endings.LIMITS) | processes.REQUEST_CLASS,
        # Celery takes any later death of a process that has been sent USR1 for a revoke.
        endings.probes(endings.TERMINATIONS),
    ],
    patience=60,
)

SIGNALS = Scenario(
    lambda rig: {
        **WATCHED,
        "worker_concurrency": 2,
        "extensions": ["slow_shutdown", "receivers", "steps"],
    },
    [
        named("worker_concurrency", processes.pool),
        {
            **signals.AROUND_TASKS,
            **signals.each(signals.OF_PREFORK),
            **signals.ORDER,
            **processes.BOOTSTEPS,
            "events of the worker": processes.events,
            "SIGTERM": processes.exit_code,
        },
    ],
)

COMMANDS = Scenario(
    lambda rig: {
        "worker_concurrency": 2,
        "worker_send_task_events": True,
        "extensions": ["sentry"],
    },
    [
        processes.SENTRY,
        *control.STAGES,
        *control.LAST_STAGES,
        {"command shutdown": control.shutdown},
    ],
)

LIMITS_AND_ROUTES = Scenario(
    lambda rig: {
        **WATCHED,
        "worker_concurrency": 4,
        "task_soft_time_limit": 1.5,
        "task_time_limit": 2.5,
        "task_queues": [
            Queue(rig.queue, Exchange(rig.queue), rig.queue),
            Queue(f"{rig.queue}-mail", Exchange(f"{rig.queue}-mail"), f"{rig.queue}-mail"),
            Broadcast(rig.new_queue("everyone")),
        ],
        "task_routes": {"describes": {"queue": f"{rig.queue}-mail"}},
        "task_queue_max_priority": 5,
        "task_inherit_parent_priority": True,
        "task_annotations": {"attribute": {"max_retries": 7}},
        "task_send_sent_event": True,
        "task_repr_maxlevels": 5,
        "task_serializer": "msgpack",
        "task_compression": "gzip",
        "accept_content": ["json", "msgpack"],
        "worker_disable_rate_limits": True,
        "worker_log_format": "<<%(asctime)s %(levelname)s %(name)s: %(message)s",
        "worker_task_log_format": "<<%(asctime)s %(levelname)s %(task_name)s: %(message)s",
        "worker_log_datefmt": "a date",
        "worker_task_log_datefmt": "a task's date",
        "worker_log_color": False,
        "worker_redirect_stdouts_level": "ERROR",
    },
    [
        {
            **named("task_queues", settings.routed),
            **named("task_annotations", settings.annotation),
            **named("task_send_sent_event", settings.events_of_a_child),
            **named("task_repr_maxlevels", settings.result_in_the_event),
            **named("worker_disable_rate_limits", settings.has_no_rate_limit),
            **named(
                "task_routes task_serializer task_compression task_inherit_parent_priority"
                " task_queue_max_priority",
                settings.child,
            ),
            **named(
                "worker_log_format worker_task_log_format worker_log_datefmt worker_log_color"
                " worker_task_log_datefmt worker_redirect_stdouts_level",
                settings.logs,
            ),
            "broadcast queue": settings.broadcast_queues,
        },
        {
            **endings.probes(endings.LIMITS_OF_THE_APP),
            **named("task_soft_time_limit", settings.ends("sleeps")),
            **named("task_time_limit", settings.ends("outlasts_the_soft_limit")),
        },
    ],
)

LATE_ACKS = Scenario(
    lambda rig: {
        **WATCHED,
        "extensions": ["root_handler"],
        "worker_concurrency": 2,
        "task_acks_late": True,
        "task_reject_on_worker_lost": True,
        "task_acks_on_failure_or_timeout": False,
        "task_acks_on_failure": False,
        "task_acks_on_timeout": False,
        "task_track_started": True,
        "task_default_exchange": f"{rig.queue}-mail",
        "task_default_exchange_type": "topic",
        "task_default_routing_key": "orders.*",
        "worker_enable_remote_control": False,
        "worker_hijack_root_logger": False,
        "worker_redirect_stdouts": False,
    },
    [
        {
            **named("task_track_started", settings.state_while_running),
            **named("worker_enable_remote_control", settings.listens_for_commands),
            **named("worker_hijack_root_logger worker_redirect_stdouts", settings.logs),
            **named(
                "task_default_queue task_default_exchange task_default_exchange_type"
                " task_default_routing_key",
                settings.through_the_exchange,
            ),
        },
        {
            **named(
                "task_acks_late task_reject_on_worker_lost", settings.ends_well_at_last("dies_once")
            ),
            **named(
                "task_acks_on_failure_or_timeout task_acks_on_failure", settings.ends("raises")
            ),
            **if_known(
                "task_acks_on_timeout",
                named("task_acks_on_timeout", settings.ends_well_at_last("sleeps_once")),
            ),
        },
    ],
)

ONE_TASK_A_PROCESS = Scenario(
    lambda rig: {
        "worker_concurrency": 1,
        "worker_max_tasks_per_child": 1,
        "task_protocol": 1,
        "task_ignore_result": True,
        "task_store_errors_even_if_ignored": True,
    },
    [
        {
            **named("worker_max_tasks_per_child task_protocol", settings.most_tasks_in_a_process),
            **named("task_ignore_result", settings.stored_after("returns")),
            **named("task_store_errors_even_if_ignored", settings.stored_after("raises")),
        }
    ],
)

SMALL_MEMORY = Scenario(
    lambda rig: {
        "worker_concurrency": 1,
        "worker_max_memory_per_child": 1,
        "worker_lost_wait": 1,
        "worker_send_task_events": True,
        "task_retry_on_worker_lost": True,
    },
    [
        named("worker_max_memory_per_child", settings.most_tasks_in_a_process)
        | if_known(
            "task_retry_on_worker_lost",
            named("task_retry_on_worker_lost", settings.ends_well_at_last("dies_once")),
        )
    ],
)


LEAST_PREFETCH = Scenario(
    lambda rig: {
        "worker_concurrency": 1,
        "task_acks_late": True,
        "worker_prefetch_multiplier": 1,
        "worker_disable_prefetch": True,
    },
    [named("worker_prefetch_multiplier worker_disable_prefetch", settings.tasks_left_in_the_queue)],
)


QUORUM_QUEUE = Scenario(
    lambda rig: {
        "worker_concurrency": 1,
        "task_default_queue_type": "quorum",
        "task_default_exchange_type": "topic",
        "broker_native_delayed_delivery_queue_type": "classic",
        "worker_agent": "celery_comparison.app.extensions:Agent",
        "worker_state_db": "state",
    },
    [
        {
            **named("task_default_queue_type worker_detect_quorum_queues", settings.quorum_queue),
            **named("worker_agent", settings.noted("agent")),
            **named("worker_state_db", settings.state_file),
        }
    ],
)


def pool(name, more_settings=None, more_probes=None):
    all_endings = endings.IN_THE_TASK | endings.BEFORE_THE_START
    some = {ending: all_endings[ending] for ending in ("return", "raise", "retry", "revoke")}
    some_endings = endings.probes(some, ["in a chain"])
    if name == "threads":
        # With threads, Celery's worker loses an event now and then, so these look at none.
        some_endings = {task: settings.ends(task) for task in ("returns", "raises", "retries_once")}
    return Scenario(
        lambda rig: {
            **WATCHED,
            "worker_pool": name,
            "worker_concurrency": 1 if name == "solo" else 3,
            **(more_settings or {}),
        },
        [
            named("worker_pool", processes.pool),
            {
                **some_endings,
                **signals.ORDER,
                "protocol 2": messages.PROBES["protocol 2"],
                "SIGTERM": processes.exit_code,
                **(more_probes or {}),
            },
        ],
    )


SCENARIOS = {
    "endings": ENDINGS,
    "messages": MESSAGES,
    "signals": SIGNALS,
    "commands": COMMANDS,
    "limits and routes": LIMITS_AND_ROUTES,
    "late acks": LATE_ACKS,
    "one task a process": ONE_TASK_A_PROCESS,
    "small memory": SMALL_MEMORY,
    "least prefetch": LEAST_PREFETCH,
    "quorum queue": QUORUM_QUEUE,
    "threads": pool(
        "threads",
        {
            "extensions": ["slow_shutdown", "receivers", "own_logging"],
            "worker_timer": "celery_comparison.app.extensions:Timer",
            "worker_timer_precision": 0.25,
        },
        signals.each(["setup_logging"])
        | named("worker_timer worker_timer_precision", settings.noted("timer")),
    ),
    "gevent": pool("gevent"),
    "eventlet": pool("eventlet", more_probes=signals.each(signals.OF_EVENTLET)),
    "solo": pool(
        "solo",
        {"task_default_rate_limit": "2/s"},
        named("task_default_rate_limit", settings.is_rate_limited),
    ),
}
PROBES = [f"{name}: {probe}" for name, scenario in SCENARIOS.items() for probe in scenario.probes]
