"""Where leasehold is meant to differ from Celery's worker."""

from typing import NamedTuple

from celery.app.defaults import DEFAULTS

from celery_comparison.probes.endings import DEATHS, PLACES

# This stands for a value that a probe sees under only one of the workers.
ABSENT = "(absent)"


class Difference(NamedTuple):
    # The first cell of a row of the table under "What differs" in docs/celery.md.
    row: str
    # What the probe sees under leasehold. All else that it sees must be as under Celery.
    values: dict


def run_three_times(sends_postrun):
    counts = ["runs", "events.task-received", "events.task-started"]
    counts += ["signals.task_received", "signals.task_prerun"]
    counts += ["signals.task_postrun"] if sends_postrun else []
    return Difference("A process that dies", dict.fromkeys(counts, 3))


def also_in_each_process():
    return Difference("Start-up signals", {"sent in": ["a task's process", "another process"]})


def refused(advice):
    error = f"leasehold runs this worker: {advice}"
    return Difference("Commands that change a worker", {"reply.error": error, "reply.ok": ABSENT})


def refused_in_other_words(advice):
    """For a command that Celery's worker refuses too, unless it was started to allow it."""
    error = f"leasehold runs this worker: {advice}"
    return Difference("Commands that change a worker", {"reply.error": error})


NOT_LISTED = Difference("Tasks that wait", {"lists it": False})
RESIZE = "change the handler's processes or in_flight in leasehold's config, or scale the replicas"
SETTING_UP = (
    "import_modules celeryd_init worker_init after_setup_logger after_setup_task_logger"
    " celeryd_after_setup"
)
START_UP = Difference(
    "Start-up signals",
    {
        "a task's process": [f"{SETTING_UP} worker_before_create_process worker_process_init"],
        "another process": [f"{SETTING_UP} worker_ready"],
    },
)

DIFFERENCES = {
    **{
        f"endings: {death}, {place}": run_three_times(sends_postrun=death == "sys.exit")
        for death in DEATHS
        for place in PLACES
    },
    **{
        f"endings: terminate with KILL, {place}": Difference(
            "`revoke`", {"signals.task_postrun": 1}
        )
        for place in PLACES
    },
    "endings: Request class, death": Difference(
        "A process that dies", {"calls": ["on_accepted"] * 3 + ["on_failure"]}
    ),
    "messages: a failed task's message": Difference(
        "A task that fails for good", {"dead letters": 1}
    ),
    "messages: delivery_info": Difference(
        "`request.delivery_info`", {"by exchange.exchange": "''"}
    ),
    "messages: hostname": Difference("The worker's name", {"hostname": "celery-PID@HOST"}),
    **{f"signals: signal {name}": also_in_each_process() for name in SETTING_UP.split()},
    "signals: signal worker_before_create_process": Difference(
        "Start-up signals", {"sent in": ["a task's process"], "sender": ["BasePool"]}
    ),
    "signals: signals at start-up": START_UP,
    **{
        f"signals: signal task_{name}": Difference(
            "Signals of the main process", {"sent in": ["a task's process"]}
        )
        for name in ("received", "failure", "revoked", "rejected", "unknown")
    },
    "solo: signals at start-up": START_UP,
    "solo: setting worker_pool": Difference("The solo pool", {"index": [0]}),
    "solo: signals at shutdown": Difference(
        "The solo pool",
        {
            "a task's process": ["worker_process_shutdown"],
            "another process": ["worker_shutting_down worker_shutdown"],
        },
    ),
    "messages: protocol 1 in pickle": Difference("Protocol 1 that is not JSON", {"runs": False}),
    "messages: properties": Difference(
        "Rare headers and properties",
        {"properties.delivery_mode": ABSENT, "properties.expiration": ABSENT},
    ),
    "messages: headers of rare types": Difference(
        "Rare headers and properties",
        {
            f"{prefix}{name}": value
            for prefix in ("", "headers.")
            for name, value in {"bytes": "'/w=='", "sum": "0.1", "time": "1577836800"}.items()
        },
    ),
    "commands: command shutdown": refused("send SIGTERM to the replica"),
    "commands: command scheduled": NOT_LISTED,
    "commands: command dump_schedule": NOT_LISTED,
    "commands: command reserved": NOT_LISTED,
    "commands: command dump_reserved": NOT_LISTED,
    "commands: command add_consumer": refused(
        "add the queue and its jobs to leasehold's config, or use `leasehold resume`"
    ),
    "commands: command cancel_consumer": refused("use `leasehold pause`"),
    "commands: command rate_limit": refused("set the job's limit in leasehold's config"),
    "commands: command pool_grow": refused(RESIZE),
    "commands: command pool_shrink": refused(RESIZE),
    "commands: command autoscale": refused_in_other_words(RESIZE),
    "commands: command pool_restart": refused_in_other_words("restart the replica"),
    "limits and routes: broadcast queue": Difference("Broadcast queues", {"consumed": 0}),
}
if "task_retry_on_worker_lost" in DEFAULTS:
    DIFFERENCES["small memory: setting task_retry_on_worker_lost"] = Difference(
        "A process that dies", {"result.retries": 0}
    )
