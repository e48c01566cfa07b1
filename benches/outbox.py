"""Jobs that an application sends in its own transactions, and that the replicas relay."""

import json
import subprocess
import time
from dataclasses import dataclass

import pika
import psycopg

from benches import ledger, measures
from benches.contenders import JOB, PROGRAMS
from benches.fleet import RunError
from benches.run import POLL, Run
from rig.waiting import wait_for

PAYLOAD_BYTES = 200
# The jobs a second at light load. The period has no common factor with that of the relay's polls.
LIGHT_RATE = 43
ENQUEUE = f"SELECT leasehold.enqueue('{JOB}', %s)"
FIRST_ROW = "SELECT min(number) FROM leasehold.outbox WHERE destination = 'job:' || %s"


@dataclass(frozen=True)
class Sender(ledger.LeaseholdLedger):
    """With `is_direct`, the application publishes to the broker and does not use the outbox."""

    is_direct: bool = False


def payload(n: int) -> str:
    work = {"n": n, "key": f"account:{n}", "to": f"account:{n % 1000}", "pad": ""}
    return json.dumps(work | {"pad": "x" * (PAYLOAD_BYTES - len(json.dumps(work)))})


def backlog(run: Run) -> measures.Figures:
    """Rows a second, from the end of the warm-up until the last is deleted. The queue is paused."""
    jobs = run.probe.jobs
    with ledger.with_database(run) as (run, database), psycopg.connect(database.owner_url) as own:
        own.execute(
            f"{ENQUEUE.replace('%s', 'it')} FROM unnest(%s::text[]) it",
            [[*map(payload, range(jobs))]],
        )
        own.commit()
        own.autocommit = True
        [[first]] = own.execute(FIRST_ROW, [JOB])

        def relayed() -> int:
            [[number]] = own.execute(FIRST_ROW, [JOB])
            return jobs if number is None else int(number - first)

        config = run.contender.commands(run.stage)[0][-1]
        pause = [str(PROGRAMS / "bench-leasehold"), "pause", run.stage.name, "--config", config]
        subprocess.run(pause, check=True, capture_output=True)
        with run.workers():
            wait_for("the warm-up", lambda: relayed() >= measures.WARM_UP * jobs, every=POLL / 4)
            before, began = relayed(), time.monotonic()
            wait_for("an empty outbox", lambda: relayed() == jobs, timeout=300, every=POLL)
            seconds = time.monotonic() - began
    if (queued := run.servers.messages(run.stage.name)) != jobs:
        raise RunError(f"the queue has {queued:,} messages, and not {jobs:,}")
    return {"rate": (jobs - before) / seconds}


def latency(run: Run) -> measures.Figures:
    """From just before the application's COMMIT, or its publish, to the job's start."""
    assert isinstance(run.contender, Sender)
    is_direct, sent = run.contender.is_direct, []
    properties = pika.BasicProperties(delivery_mode=2)
    with (
        ledger.with_database(run) as (run, database),
        psycopg.connect(database.url) as app,
        pika.BlockingConnection(pika.URLParameters(run.stage.amqp_url)) as broker,
        run.workers() as fleet,
    ):
        channel = broker.channel()
        run.await_consumers(fleet)
        for n in range(run.probe.jobs):
            time.sleep(1 / LIGHT_RATE)
            if not is_direct:
                app.execute(ENQUEUE, [payload(n)])
            sent.append(time.time_ns())
            if is_direct:
                channel.basic_publish("", run.stage.name, payload(n), properties)
            app.commit()
        run.await_end(fleet)
        ledger.check_balances(run, database)
    run.check_totals()
    return measures.waits(sent, run.probe.times)
