"""Each probe for which leasehold differs from Dramatiq's worker on purpose."""

from typing import NamedTuple


class Difference(NamedTuple):
    row: str
    """The first cell of the row in docs/dramatiq.md that gives the reason."""
    value: object
    """What leasehold shows. Of a dict, only the entries that differ are given."""


_NEVER_RUNS = {"stories": [], "runs": 0, "dead letters": 1}
_HAS_NO_RESULT = _NEVER_RUNS | {"result": "missing", "kept for minutes": 0}
_ID = "A `message_id` that is missing, empty or very long"
_CONSUMERS = "The hooks of consumer threads"
_WATCH = "`--watch` and its options"

DIFFERENCES = {
    "dead letters' queue": Difference("A message that fails for good", ".dead"),
    "raises with no Retries": Difference(
        "An actor that raises, with no middleware to retry it", ["after_nack", 1]
    ),
    "kills its process": Difference("A process that dies", "runs again"),
    "blocks past its time limit": Difference(
        "An actor that goes on past its time limit", "is killed and runs again"
    ),
    "actor option priority": Difference("An actor's `priority`", ["idle", "urgent"]),
    "actor's messages are confirmed": Difference("Messages that an actor sends", {"result": True}),
    "actor declares a queue": Difference(
        "A queue that is declared after `init`", {"result": False}
    ),
    "without message_id": Difference(_ID, _NEVER_RUNS),
    "message_id, empty": Difference(_ID, _HAS_NO_RESULT),
    "message_id, long": Difference(_ID, _HAS_NO_RESULT),
    "hook after_consumer_thread_boot": Difference(_CONSUMERS, "not called"),
    "hook before_consumer_thread_shutdown": Difference(_CONSUMERS, "not called"),
    "middleware pauses the worker": Difference("`Worker.pause`", "goes on"),
    "has --processes": Difference("`--processes`", False),
    "has --queues": Difference("`--queues`", False),
    "has --worker-shutdown-timeout": Difference("`--worker-shutdown-timeout`", False),
    "has --worker-fork-timeout": Difference("`--worker-fork-timeout`", False),
    "has --use-spawn": Difference("`--use-spawn`", False),
    "has --pid-file": Difference("`--pid-file`", False),
    "has --watch": Difference(_WATCH, False),
    "has --watch-use-polling": Difference(_WATCH, False),
    "has --watch-include": Difference(_WATCH, False),
    "has --watch-exclude": Difference(_WATCH, False),
}
