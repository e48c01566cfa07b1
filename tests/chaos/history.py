"""What happened in a chaos run, as plain data.

Times are the machine's monotonic clock, which all its processes share. They tell what came before
what. Only the rule about stops allows for how long something may take.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict


class Value(TypedDict):
    """A key's state. `run` wrote it, and is None while nobody has."""

    balance: int
    run: str | None
    fence: int


@dataclass(frozen=True)
class Job:
    """A job that the producer sent. One that is not confirmed may or may not have arrived."""

    id: str
    sent: float
    confirmed: bool
    dies: str | None = None
    follow_up: str | None = None
    # Equal messages with no id are as many jobs. `confirmed` is then about all of them.
    equal_messages: int = 1
    has_id: bool = True


@dataclass(frozen=True)
class Run:
    """One call of the handler that got as far as a reply."""

    name: str
    job: str
    id: str
    parent: str | None
    fence: int
    saw: dict[str, Value]
    wrote: dict[str, Value]
    outcome: str
    began: float
    ended: float
    # The process id of the daemon that called it.
    daemon: int = 0
    # Its reply publishes an event.
    has_event: bool = False


@dataclass(frozen=True)
class DeadLetter:
    id: str
    reason: str
    attempts: int
    # The name of its last run, if that ended in a reply.
    error: str = ""


@dataclass(frozen=True)
class Span:
    began: float
    ended: float


@dataclass(frozen=True)
class Loss(Span):
    """Redis lacked data within this span, and had it all again by the end."""

    # /readyz gave the loss as its reason.
    is_reported: bool
    # State changed while the data was missing.
    has_committed: bool
    # Every replica went on once the data was back.
    has_resumed: bool


@dataclass
class History:
    # The queue was ordered. `jobs` are in the order of their sending.
    is_ordered: bool = False
    # The queue had `fair_by` and a narrow window, and the big tenant sent floods.
    is_fair: bool = False
    jobs: list[Job] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)
    # The runs that a daemon reported as done on reply_to, and when that was first heard.
    answered: dict[str, float] = field(default_factory=dict)
    # The runs whose events the broker has, in its order. One can stand here more than once.
    events: list[str] = field(default_factory=list)
    # The process ids of daemons that are from before events kept the order of their jobs.
    daemons_with_unordered_events: set[int] = field(default_factory=set)
    dead: list[DeadLetter] = field(default_factory=list)
    state: dict[str, Value] = field(default_factory=dict)
    # The replica had every write made before one began, and the old primary was gone by its end.
    failovers: list[Span] = field(default_factory=list)
    # By a daemon's process id: when its replica, or that one's link to RabbitMQ, was in a fault.
    disturbed: dict[int, list[Span]] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    # When a daemon logged that Redis has lost data, and that line.
    loss_reports: list[tuple[float, str]] = field(default_factory=list)
    # What is wrong with the jobs of composed.py.
    miscomposed: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    bad_exits: list[str] = field(default_factory=list)


def read_runs(log: Path) -> dict[str, Run]:
    runs = {}
    for line in log.read_text().splitlines():
        # SIGKILL can tear a line; see handler.py.
        with suppress(json.JSONDecodeError):
            run = Run(**json.loads(line))
            runs[run.name] = run
    return runs
