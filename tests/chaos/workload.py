"""The jobs of a chaos run: their config, and a seeded stream of them.

A few small banks keep the keys hot. Money only moves within a bank, so its balances sum to zero.

A payload has an `id`; `change`, the amount to add to each key; `write` and `read`, its keys;
`work`, the seconds to take; and perhaps `failures` (attempts to fail first), `dies` (the reason
for which it must end in the dead letters), `follow_up` (a job to enqueue) and `event` (where to
publish the name of its run). One with `burst` is sent with no pause after it, and one that
`is_unanswered` with no `reply_to`.
Most have a `tenant`. `load` is how much of a job it counts for in the producer's rate.
"""

import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

NAMESPACE = "chaos"
BANK, RECEIPTS = QUEUES = ("bank", "receipts")
# The queue of the jobs in composed.py, and what their keys begin with.
COMPOSED = "composed"
LEASE = 0.6
DOOMED_ATTEMPTS = 3
BANKS = [[f"account:{bank}{number}" for number in range(4)] for bank in "abc"]
GROUPED = "grouped"
# Transfers with `remember = "0s"`, and transfers in messages that have no id.
FORGOTTEN, WITHOUT_ID = "forgotten", "without_id"
# Nothing recognises a producer's duplicate of these, so each message is a job of its own.
NOT_DEDUPLICATED = (FORGOTTEN, WITHOUT_ID)
# How often each kind of job is sent.
MIX = {
    "transfer": 40,
    FORGOTTEN: 12,
    WITHOUT_ID: 12,
    "optimistic": 8,
    "audit": 13,
    "flaky": 9,
    "rejected": 3,
    "doomed": 3,
}
# The share of the messages with no id that are followed by an equal one.
EQUAL_MESSAGES = 0.2
# The share of sendings that are a burst of grouped jobs on one account.
BURSTS = 0.05
# On an ordered queue, the share that are a long burst. Only quick jobs that send nothing form
# groups there, and only once the sequencer has seen some of them end.
LONG_BURSTS = 0.06
BIG_TENANT = "big"
# The share of the sendings that each tenant has. None stands for messages that name no tenant.
TENANTS = {BIG_TENANT: 60, "small-1": 10, "small-2": 10, "small-3": 10, None: 10}
# The settings of a fair queue. A flood, or what a fault leaves waiting, overfills this window.
FAIR = {"fair_by": "${payload.tenant}", "prefetch": 16}
# Floods are not left to chance, so that the shortest run has one. These count sendings.
FIRST_FLOOD, FLOOD_PERIOD = 10, 80
FLOOD_SIZE = 100
FLOOD_JOBS = {"transfer": 60, GROUPED: 10, FORGOTTEN: 15, WITHOUT_ID: 15}
# The routing key is also the name of the queue that gets the events.
EVENT = {"exchange": "amq.direct", "routing_key": "transferred"}

Payload = dict[str, Any]


def config(log: Path) -> dict[str, Any]:
    """All but the servers' addresses."""
    command = [sys.executable, "-IS", str(Path(__file__).with_name("handler.py")), str(log)]

    def job(name: str, attempts: int = 1000, **settings: object) -> dict[str, object]:
        section = {
            "queue": BANK,
            "type": name,
            "id": "${payload.id}",
            "write": ["${payload.write[*]}"],
            "read": ["${payload.read[*]}"],
            "remember": "1day",
            "publish_to": EVENT["exchange"],
            # A killed child costs an attempt, and must not be what ends a job.
            "retry": {"attempts": attempts, "delay": "100ms", "max_delay": "400ms"},
            "handler": {"kind": "process", "command": command, "processes": 1, "in_flight": 4},
        } | settings
        return {key: value for key, value in section.items() if value is not None}

    return {
        "namespace": NAMESPACE,
        "admin": {"listen": "127.0.0.1:0"},
        "log": {"format": "json"},
        "pool": {"concurrency": 8},
        "locks": {"lease": f"{LEASE * 1000:.0f}ms", "max_wait": "2s"},
        "shutdown": {"drain": "300ms"},
        "jobs": {
            "transfer": job("transfer"),
            FORGOTTEN: job(FORGOTTEN, remember="0s"),
            WITHOUT_ID: job(WITHOUT_ID, id=None, remember=None),
            "optimistic": job("optimistic", locking="optimistic"),
            GROUPED: job(GROUPED, commit="grouped"),
            "audit": job("audit", limit={"running": 3}),
            "doomed": job("doomed", DOOMED_ATTEMPTS),
            # By the id that the daemon derives, which must be the same each time it is sent.
            "receipt": job("receipt", queue=RECEIPTS, id="${properties.message_id}"),
        },
    }


def _payload(job_id: str, change: dict[str, int], **more: object) -> Payload:
    return {"id": job_id, "change": change, "write": list(change), "read": [], **more}


def _transfer(rng: random.Random, job_id: str, accounts: list[str], work: float) -> Payload:
    (source, target), amount = accounts, rng.randint(1, 99)
    payload = _payload(job_id, {source: -amount, target: amount}, work=work)
    if rng.random() < 0.25:
        receipt = _payload(f"{job_id}-receipt", {f"receipts:{rng.randrange(4)}": 1})
        delay = rng.choice(["0s", "300ms"])
        payload["follow_up"] = {"job": "receipt", "payload": receipt, "delay": delay}
    if rng.random() < 0.4:
        payload["event"] = EVENT
    # On an ordered queue, only a job that sends nothing at all frees its place as it commits.
    if rng.random() < 0.3:
        payload["is_unanswered"] = True
    return payload


def _burst(rng: random.Random, burst_id: str) -> Iterator[tuple[str, Payload]]:
    """Quick transfers from one account, of which several reach each replica and form a group."""
    source, *others = rng.sample(rng.choice(BANKS), 4)
    size = rng.randint(6, 18)
    for number in range(size):
        # Some outlast the time for which a group stays open, and a few the lease.
        (work,) = rng.choices([0, 0.004, 0.04, 1.5 * LEASE], [60, 35, 4.7, 0.3])
        payload = _transfer(rng, f"{burst_id}-{number}", [source, rng.choice(others)], work)
        fates: list[Payload] = [{}, {"failures": 1}, {"dies": "rejected"}]
        (fate,) = rng.choices(fates, [88, 6, 6])
        yield GROUPED, payload | fate | {"burst": number < size - 1}


def _long_burst(rng: random.Random, burst_id: str) -> Iterator[tuple[str, Payload]]:
    """A row of transfers from one account. Most take no time and send nothing."""
    # Behind other jobs, most would be redelivered before their turn, and then form no series.
    source, *others = (f"account:{burst_id}:{number}" for number in range(4))
    size = rng.randint(40, 120)
    for number in range(size):
        name, accounts = f"{burst_id}-{number}", [source, rng.choice(others)]
        (work,) = rng.choices([0, 0.04, 1.5 * LEASE], [99, 0.9, 0.1])
        payload = _transfer(rng, name, accounts, work)
        if rng.random() < 0.93:
            payload = _payload(name, payload["change"], work=work, is_unanswered=True)
        fates: list[Payload] = [{}, {"failures": 1}, {"dies": "rejected"}]
        (fate,) = rng.choices(fates, [98, 1, 1])
        kind = GROUPED if rng.random() < 0.95 else "transfer"
        yield kind, payload | fate | {"burst": number < size - 1, "load": 0.1}


def _flood(rng: random.Random, flood_id: str, is_wide: bool) -> Iterator[tuple[str, Payload]]:
    """A backlog that waits for one account or, if it is wide, only for slots."""
    source, *others = (f"account:flood:{number}" for number in range(4))
    for number in range(FLOOD_SIZE):
        name = f"{flood_id}-{number}"
        if is_wide:
            payload = _payload(name, {f"reports:{number}": 1}, work=0.3)
        else:
            payload = _transfer(rng, name, [source, rng.choice(others)], 0.01)
        (kind,) = rng.choices(list(FLOOD_JOBS), list(FLOOD_JOBS.values()))
        fate = {"failures": 1} if rng.random() < 0.03 else {}
        yield kind, payload | fate | {"burst": number < FLOOD_SIZE - 1, "load": 0.4}


def _sending(rng: random.Random, name: str, is_ordered: bool) -> Iterable[tuple[str, Payload]]:
    if is_ordered and rng.random() < LONG_BURSTS:
        return _long_burst(rng, name)
    return _burst(rng, name) if rng.random() < BURSTS else [_job(rng, name)]


def _job(rng: random.Random, job_id: str) -> tuple[str, Payload]:
    kind = rng.choices(list(MIX), list(MIX.values()))[0]
    accounts = rng.choice(BANKS)
    # Now and then a job outlasts the lease and the drain.
    work = 1.5 * LEASE if rng.random() < 0.004 else round(rng.uniform(0.005, 0.04), 3)
    if kind == "audit":
        return kind, _payload(job_id, {f"audits:{rng.randrange(8)}": 1}, read=accounts, work=work)

    payload = _transfer(rng, job_id, rng.sample(accounts, 2), work)
    match kind:
        case "flaky":
            job = rng.choice(["transfer", "transfer", *NOT_DEDUPLICATED])
            return job, payload | {"failures": rng.randint(1, 2)}
        case "rejected":
            return "transfer", payload | {"dies": "rejected"}
        case "doomed":
            return kind, payload | {"dies": "exhausted"}
        case _:
            return kind, payload


def jobs(seed: int, is_ordered: bool, has_floods: bool) -> Iterator[tuple[str, Payload]]:
    """Endless, as (type, payload). One in thirty comes twice, as from a producer in doubt."""
    rng = random.Random(seed)
    for number in itertools.count():
        floods, since_flood = divmod(number - FIRST_FLOOD, FLOOD_PERIOD)
        sending: Iterable[tuple[str, Payload]]
        tenant: str | None
        if has_floods and since_flood == 0:
            sending, tenant = _flood(rng, f"job-{number}", is_wide=floods % 2 == 1), BIG_TENANT
        else:
            sending = _sending(rng, f"job-{number}", is_ordered)
            (tenant,) = rng.choices(list(TENANTS), list(TENANTS.values()))
        for kind, payload in sending:
            if tenant:
                payload["tenant"] = tenant
            chance_of_two = 0 if kind in NOT_DEDUPLICATED else 1 / 30
            # The checker could not tell the follow-ups of two equal messages apart.
            if kind == WITHOUT_ID and "follow_up" not in payload:
                chance_of_two = EQUAL_MESSAGES
            yield from [(kind, payload)] * (2 if rng.random() < chance_of_two else 1)
