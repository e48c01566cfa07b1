"""`batch`: several jobs in one call of the handler."""

import json
import sys

import pytest

from rig import wait_for
from rig.endpoint import Endpoint
from shared import BATCH_HANDLER

KEYED = {"id": "${payload.n}", "write": "${payload.key}"}


def job(rig, size=100, wait="200ms", handler=None, **settings):
    command = [sys.executable, "-IS", str(BATCH_HANDLER), str(rig.folder / "calls")]
    handler = {"kind": "process", "command": command, **(handler or {})}
    batch = {"size": size, "wait": wait}
    return {"queue": rig.queue, "handler": handler, "batch": batch, **settings}


def calls(rig):
    log = rig.folder / "calls"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def numbers(call):
    return [each["payload"]["n"] for each in call["jobs"]]


def start_on(rig, payloads, work, **sections):
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(rig.queue, payloads)
    return rig.start(rig.config(jobs={"work": work}, **sections))


def test_a_backlog_runs_in_full_batches_with_no_redis(rig):
    daemon = start_on(rig, [{"n": n} for n in range(3000)], job(rig, wait="30s"), redis=None)
    daemon.wait_settled("done", 3000)
    assert [numbers(call) for call in calls(rig)] == [
        list(range(first, first + 100)) for first in range(0, 3000, 100)
    ]


def test_replicas_commit_each_job_once_under_its_own_id_through_a_crash(rig):
    payloads = [{"n": n, "key": f"k{n % 7 if n % 2 else n}"} for n in range(3000)]
    first = start_on(rig, payloads + payloads[::10], job(rig, lease="1s", **KEYED))
    second = rig.start()
    wait_for("some to be done", lambda: first.settled("done"))
    first.kill()

    def total():
        keys = {f"{{{rig.namespace}}}:state:{payload['key']}" for payload in payloads}
        return sum(int(value or 0) for value in rig.redis.mget(keys))

    wait_for("all to be done", lambda: total() >= 3000 and not rig.amqp.depth(rig.queue), 90)
    second.wait_metric("held_bytes", 0)
    assert (total(), rig.cli_json("result", "work", "2999")) == (3000, [2999])
    assert max(len(call["jobs"]) for call in calls(rig)) > 10


@pytest.mark.parametrize("handler", [{}, {"kind": "exec", "input": "job"}])
def test_only_the_jobs_to_blame_spend_attempts(rig, handler):
    payloads = [{"n": n, "key": "total"} for n in range(16)]
    payloads[3]["spoils"], payloads[8]["fails"], payloads[9]["fails"] = True, "retry", "reject"
    retry = {"attempts": 2, "delay": "100ms"}
    daemon = start_on(rig, payloads, job(rig, 16, handler=handler, retry=retry, **KEYED))

    dead = {m.payload["n"]: m.headers for m in rig.amqp.take(rig.dead_queue, 3)}
    daemon.wait_settled("done", 13)
    assert {n: it["leasehold-attempts"] for n, it in dead.items()} == {3: 2, 8: 2, 9: 1}
    assert (dead[9]["leasehold-error"], rig.state("total")) == ("not this one", 13)
    retried = {
        each["payload"]["n"] for c in calls(rig) for each in c["jobs"] if each["attempt"] > 1
    }
    assert retried == {3, 8}


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ({"failed": [{"index": 9}]}, "the index 9, but the batch's indexes are 0 to 0"),
        ({"failed": [{"index": -1}]}, "malformed: in `failed`"),
        ({"failed": [{"index": 0, "outcome": "done"}]}, "not retry, reject or defer"),
        ({"results": [1] * 9}, "9 `results` for a batch of 1"),
        ({"state": {"other": 1}}, "which no job of the batch that is done writes"),
    ],
)
def test_a_reply_that_does_not_fit_its_batch_loses_nothing(rig, reply, error):
    payloads = [{"n": n, "key": "total"} for n in range(4)]
    payloads[2]["reply"] = reply
    daemon = start_on(rig, payloads, job(rig, 4, retry={"attempts": 1}, **KEYED))
    [letter] = rig.amqp.take(rig.dead_queue)
    daemon.wait_settled("done", 3)
    assert error in letter.headers["leasehold-error"]
    assert (letter.payload["n"], rig.state("total")) == (2, 3)


def test_a_cancel_stops_the_batch_and_the_others_run_again_at_no_attempt(rig):
    payloads = [{"n": n, "key": "total"} for n in range(5)]
    payloads[3]["gate"] = "never"
    daemon = start_on(rig, payloads, job(rig, 5, **KEYED))
    wait_for("the call", lambda: calls(rig))
    rig.cli("cancel", "work", "3")
    daemon.wait_settled("done", 4)
    daemon.wait_settled("cancelled")
    assert (rig.state("total"), daemon.settled("retried")) == (4, 0)


def test_an_ordered_queue_keeps_its_order_in_batches(rig):
    payloads = [{"n": n, "key": f"k{n % 40}"} for n in range(600)]
    queues = {rig.queue: {"ordered": True}}
    daemon = start_on(rig, payloads, job(rig, wait="20ms", **KEYED), queues=queues)
    daemon.wait_settled("done", 600)
    ran = [n for call in calls(rig) for n in numbers(call)]
    assert sorted(ran, key=lambda n: n % 40) == sorted(range(600), key=lambda n: n % 40)
    assert len(calls(rig)) < 300


def test_a_batch_counts_once_against_the_limit_of_its_jobs(rig):
    payloads = [{"n": n, "tenant": n % 2} for n in range(400)]
    limit = {"key": "${payload.tenant}", "running": 1, "rate": "2/s"}
    daemon = start_on(rig, payloads, job(rig, handler={"processes": 4}, limit=limit))
    daemon.wait_settled("done", 400)
    assert all(len({n % 2 for n in numbers(call)}) == 1 for call in calls(rig))


def test_no_job_is_acked_before_what_its_unremembered_batch_sends(rig):
    exchange = f"{rig.namespace}-missing"
    payloads = [{"n": n} for n in range(5)]
    payloads[4]["reply"] = {"publish": [{"exchange": exchange}]}
    daemon = start_on(rig, payloads, job(rig, 5, publish_to=exchange), redis=None)
    daemon.wait_unready()
    daemon.kill()
    assert len(rig.amqp.take(rig.queue, 5)) == 5


def test_an_http_endpoint_gets_the_batch_as_one_post(rig):
    endpoint = rig.cleanup.enter_context(Endpoint())
    handler = {"kind": "http", "url": endpoint.url, "input": "job"}
    work = job(rig, 3, "30s", **KEYED) | {"handler": handler}
    daemon = start_on(rig, [{"n": n, "key": f"k{n}"} for n in range(3)], work)
    daemon.wait_settled("done", 3)
    [request] = endpoint.requests
    batch = json.loads(request.body)
    assert (numbers(batch), batch["state"]) == ([0, 1, 2], dict.fromkeys(["k0", "k1", "k2"]))
    assert int(request.headers["Leasehold-Fence"]) == max(it["fence"] for it in batch["jobs"])
