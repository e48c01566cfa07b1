"""Input that is within every bound takes down neither the daemon nor Redis."""

import gzip
import json
import sys

import pytest

from rig import wait_for
from rig.memory import MIB, cap_memory, peak_memory

HELD = {"held": "32MiB"}
GZIP = {"content_encoding": "gzip", "content_type": "application/json"}
# It answers each job after reading only the start of its line, and keeps no log of the bodies.
COUNTING = """
import re, sys
for line in sys.stdin.buffer:
    seq = re.search(rb'"seq":(\\d+)', line[:200] + line[-200:])[1].decode()
    print('{"seq": %s, "outcome": "done"}' % seq, flush=True)
"""
HANDLER = {"kind": "process", "command": [sys.executable, "-IS", "-c", COUNTING], "processes": 1}

on_both_queues = pytest.mark.parametrize("is_ordered", [False, True], ids=["plain", "ordered"])


def configure(rig, is_ordered, bounds=HELD, **settings):
    job = {"queue": rig.queue, "handler": HANDLER, "id": "${payload.id}", "write": "${payload.key}"}
    return rig.config(
        bounds=bounds,
        locks={"lease": "2s"},
        queues={rig.queue: {"ordered": is_ordered}},
        jobs={"work": job | settings},
    )


def padded(number, size, keys=1000):
    return json.dumps({"id": number, "key": number % keys, "padding": "x" * size}).encode()


def run_under_cap(rig, jobs, most):
    daemon = cap_memory(rig.start(), most)

    def has_finished():
        assert daemon.is_running(), f"the daemon took more than {most // MIB} MiB"
        return daemon.settled("done") == jobs

    wait_for("every job", has_finished, timeout=180, every=0.5)
    print(f"peak: {peak_memory(daemon) // MIB} MiB")


@on_both_queues
def test_compressed_bodies_count_at_their_inflated_size(rig, is_ordered):
    rig.amqp.declare(rig.queue, delivery_limit=1000)
    # Small bodies open the window wide before the large ones come.
    bodies = [padded(n, 0 if n < 50 else 15 * MIB) for n in range(50 + 16)]
    rig.amqp.publish_all(rig.queue, (gzip.compress(body, 3) for body in bodies), **GZIP)
    configure(rig, is_ordered)

    run_under_cap(rig, len(bodies), most=320 * MIB)


@on_both_queues
def test_a_backlog_of_large_bodies_stays_in_the_broker(rig, is_ordered):
    rig.amqp.declare(rig.queue, delivery_limit=1000)
    for first in range(0, 150, 25):
        rig.amqp.publish_all(
            rig.queue, (padded(n, 2_000_000, keys=7) for n in range(first, first + 25))
        )
    configure(rig, is_ordered)

    run_under_cap(rig, 150, most=200 * MIB)


@on_both_queues
def test_a_body_that_kills_the_daemon_as_it_is_read_is_dead_lettered(rig, is_ordered):
    rig.amqp.declare(rig.queue, delivery_limit=20)
    neighbours = [padded(number, 0) for number in range(20)]
    bodies = [*neighbours[:10], padded(99, 400 * MIB), *neighbours[10:]]
    rig.amqp.publish_all(rig.queue, (gzip.compress(body, 3) for body in bodies), **GZIP)
    handler = rig.handler.config()
    configure(rig, is_ordered, {"body": "512MiB", "held": "1GiB"}, handler=handler)

    def has_settled():
        if not rig.daemons or not rig.daemons[-1].is_running():
            assert len(rig.daemons) <= 8, "the crash loop does not end"
            cap_memory(rig.start(ready=False), 200 * MIB)
        finished = {run.payload["id"] for run in rig.handler.finished()}
        return len(finished) == len(neighbours) and rig.amqp.depth(rig.dead_queue)

    wait_for("the dead letter and every neighbour", has_settled, timeout=180, every=0.1)
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "crashed"


def most_commands_in_one_call(rig, work):
    """Counts what MONITOR shows. Unlike a time, that is the same on a busy machine."""
    with rig.redis.monitor() as monitor:
        work()
        rig.redis.echo("the end")
        most = count = 0
        while (seen := monitor.next_command())["command"] != "ECHO the end":
            count = count + 1 if seen["client_type"] == "lua" else 0
            most = max(most, count)
    return most


@on_both_queues
def test_no_call_to_redis_grows_with_the_square_of_a_jobs_keys(rig, is_ordered):
    rig.private_redis()
    configure(rig, is_ordered, write=["${payload.keys[*]}"], lease="20s")
    daemons = [rig.start(), rig.start()]
    jobs = [{"id": number, "keys": list(range(1000))} for number in range(12)]

    def work():
        rig.amqp.publish_all(rig.queue, jobs)
        wait_for("every job", lambda: sum(it.settled("done") for it in daemons) == len(jobs), 120)

    assert most_commands_in_one_call(rig, work) < 20_000


@pytest.mark.parametrize("replicas", [1, 2])
def test_state_that_takes_several_calls_to_read_reaches_each_job_whole(rig, replicas):
    values = {key: key * 1_500_000 for key in "abcdefg"}
    for key, value in values.items():
        rig.redis.set(f"{{{rig.namespace}}}:state:{key}", json.dumps(value))
    rig.config(jobs={"work": rig.job(write="count", read=[*values, "unset"])})
    daemons = [rig.start() for _ in range(replicas)]

    rig.amqp.publish_all(rig.queue, [{"add": 1, "n": number} for number in range(4)])

    wait_for("every job", lambda: sum(daemon.settled("done") for daemon in daemons) == 4)
    for count, run in enumerate(rig.handler.started()):
        assert run.job["state"] == values | {"count": count or None, "unset": None}
