"""The two replies that spend no attempt."""

import itertools

from rig import Rig, holds_for, wait_for
from rig.endpoint import Answer, Endpoint

ONCE = {"attempts": 1, "delay": "100ms"}


def test_a_deferred_job_waits_in_the_broker_and_frees_its_key(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(write=["a"], retry=ONCE)}))
    rig.publish({"name": "later", "reply": {"outcome": "defer", "after": "500ms"}})
    rig.publish({"add": 1})

    runs = rig.handler.wait_started(3, "later")

    assert {run.attempt for run in runs} == {1}
    assert [run.job.get("deferred") for run in runs[:3]] == [None, 1, 2]
    assert all(b.started - a.started >= 0.5 for a, b in itertools.pairwise(runs))
    assert daemon.settled("deferred") >= 2 and rig.state("a") == 1
    assert daemon.stop() == 0
    wait_for(
        "the broker to have it", lambda: rig.amqp.delayed(rig.queue) + rig.amqp.depth(rig.queue)
    )


def test_unavailable_pauses_that_job_alone_until_it_answers_otherwise(rig: Rig):
    script = """while read -r job; do
        outcome=done seq=${job#*:}
        case $job in *'"job":"bank"'*) [ -e up ] || outcome=unavailable; echo >> calls;; esac
        printf '{"seq":%s,"outcome":"%s","error":"no bank"}\\n' "${seq%%,*}" $outcome
    done"""
    config = rig.config(
        handlers={"app": {"kind": "process", "command": ["sh", "-c", script]}},
        defaults={"queue": rig.queue, "handler": "app", "retry": ONCE},
        jobs={
            "work": None,
            "mail": {"type": "mail"},
            "bank": {"type": "bank", "write": ["${payload}"]},
        },
    )
    daemon = rig.start(config)

    rig.amqp.publish_all(rig.queue, range(300), type="bank")
    daemon.wait_log("no bank", job="bank")
    daemon.wait_metric("handler_up", 0, job_name="bank")
    rig.amqp.publish_all(rig.queue, range(50), type="mail")
    daemon.wait_settled("done", 50, job_name="mail")
    assert daemon.metric("handler_up", job_name="mail") == 1
    holds_for("calls to be few", lambda: len((rig.folder / "calls").read_text()) < 50, 1)

    (rig.folder / "up").touch()
    daemon.wait_settled("done", 300, job_name="bank")
    daemon.wait_metric("handler_up", 1, job_name="bank")
    assert daemon.settled("retried") + daemon.settled("dead") == 0


def test_exit_codes_defer_and_say_unavailable(rig: Rig):
    script = """echo $LEASEHOLD_ATTEMPT >> runs
        case $(wc -l < runs) in *1|*2) exit 65;; *3) exit 69;; esac"""
    codes = {"defer_on": [65], "unavailable_on": [69]}
    handler = {"kind": "exec", "command": ["sh", "-c", script], **codes}
    daemon = rig.start(
        rig.config(jobs={"work": {"queue": rig.queue, "retry": ONCE, "handler": handler}})
    )

    rig.publish({})

    daemon.wait_settled("done")
    assert (rig.folder / "runs").read_text().split() == ["1"] * 4
    assert daemon.settled("deferred") >= 2 and daemon.logs("the handler is down")


def test_statuses_defer_and_say_unavailable(rig: Rig):
    with Endpoint(Answer(429, {"Retry-After": "1"}), Answer(503, body=b"no bank")) as endpoint:
        handler = {"kind": "http", "url": endpoint.url, "defer_on": [429], "unavailable_on": [503]}
        job = {"queue": rig.queue, "retry": ONCE, "handler": handler}
        daemon = rig.start(rig.config(jobs={"work": job}))

        rig.publish({})

        daemon.wait_settled("done")
    first, second, _ = endpoint.requests
    assert second.time - first.time >= 1
    assert {request.headers["Leasehold-Attempt"] for request in endpoint.requests} == {"1"}
    assert daemon.logs("no bank")


def test_a_code_cannot_mean_two_things(rig: Rig):
    handler = {"kind": "exec", "command": ["true"], "reject_on": [3], "defer_on": [3]}
    config = rig.config(jobs={"work": {"queue": rig.queue, "handler": handler}})
    assert "defer_on: 3 is also in reject_on" in rig.cli("check", config=config, expect=2).stderr
