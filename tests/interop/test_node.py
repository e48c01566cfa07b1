"""Node functions under the package's `serve`."""

import json
import subprocess
import tomllib

import pytest
from node_project import dead_error, from_guide, install, notes, shared

from rig import Rig, published, wait_for


def functions(rig: Rig, **jobs):
    return shared(rig, "functions.mjs", jobs)


def tried(rig: Rig, job: str, payload: object, *flags: str, expect: int = 0):
    [trial] = rig.cli_json("try", "--json", job, json.dumps(payload), *flags, expect=expect)
    return trial["reply"]


def listen(rig: Rig) -> str:
    """A queue for what the apps publish."""
    heard = rig.new_queue("heard")
    rig.amqp.declare(heard, "classic")
    with rig.amqp.channel() as channel:
        channel.queue_bind(heard, "amq.topic", rig.queue)
    return heard


def test_the_node_example_never_oversells_and_sends_a_receipt_for_each_sale(rig: Rig):
    config = published.example(rig, "node")
    install(rig.folder)
    daemon = rig.start(config)
    rig.cli("state", "set", "stock:tea", "10")

    # U+2028 ends a line for some versions of Node's readline.
    body = '{"order_id": "o-%d", "sku": "tea", "count": 3, "note": "a\u2028b"}'
    rig.amqp.publish_all(rig.queue, [(body % n).encode() for n in range(5)], type="order")

    daemon.wait_settled("done", 3, job_name="receipt")
    daemon.wait_settled("dead", 2, job_name="order")
    assert rig.state("stock:tea") == 1
    assert daemon.stop() == 0
    assert len(daemon.logs("receipt for order", handler="shop")) == 3


def test_the_guides_first_example_counts_visits(rig: Rig):
    install(rig.folder)
    (rig.folder / "visits.mjs").write_text(from_guide("js", "// visits.mjs"))
    config = tomllib.loads(from_guide("toml", "[jobs.visit]"))
    config["jobs"]["visit"]["queue"] = rig.queue
    rig.start(rig.config(**config))

    assert tried(rig, "visit", {"page": "/home"}, "--state", '{"visits:/home": 41}')["result"] == 42
    assert rig.cli_json("enqueue", "visit", '{"page": "/home"}', "--wait") == [1]
    rig.publish({"page": "home"})
    assert dead_error(rig) == "home is not a path"


@pytest.mark.parametrize("body", [b'{"n": 12345678901234567890, "s": "]}\\""}', b"7", b"\xff\x00"])
def test_a_job_has_what_its_document_says(rig: Rig, body):
    rig.start(functions(rig, describe={"write": ["a"], "read": ["b"]}))
    rig.cli("state", "set", "b", "[1]")
    answers = rig.new_queue("answers")
    rig.amqp.declare(answers, "classic")
    properties = {"type": "describe", "message_id": "m-1", "reply_to": answers}

    rig.publish(body, headers={"tenant": "north"}, **properties)

    job = rig.amqp.take(answers)[0].payload
    assert properties.items() <= job.pop("properties").items()
    assert job == {
        "name": "describe",
        "id": "m-1",
        "attempt": 1,
        "deferred": 0,
        "ordered": False,
        "keys": {"write": ["a"], "read": ["b"]},
        "state": {"a": None, "b": [1]},
        "headers": {"tenant": "north"},
        "queue": rig.queue,
        "routingKey": rig.queue,
        "body": body.decode("latin1"),
        "has": {"fence": True, "key": 22},
    }


def test_a_result_that_cannot_be_json_fails_only_its_job(rig: Rig):
    daemon = rig.start(functions(rig, bad={}, bystander={}))
    rig.publish({}, type="bystander")
    kinds = ["bigint", "cycle", "nan", "map", "promise"]

    rig.amqp.publish_all(rig.queue, [{"kind": kind} for kind in kinds], type="bad")

    assert all("the result cannot be JSON" in dead_error(rig) for _ in kinds)
    (rig.folder / "bystanders.gate").touch()
    daemon.wait_settled("done", job_name="bystander")
    assert len(notes(rig, "started")) == 1


def test_state_keeps_every_digit_that_the_job_has_not_changed(rig: Rig):
    rig.start(functions(rig, count={"write": ["a", "b"]}))
    changed = '{"id":9007199254740993,"text":"9007199254740993","count":%d}'
    unchanged = "[18446744073709551617,0.10000000000000000001,1e999]"
    rig.cli("state", "set", "a", changed % 1)
    rig.cli("state", "set", "b", unchanged)

    assert rig.cli_json("enqueue", "count", "{}", "--wait") == ["bigint"]

    stored = [rig.redis.get(f"{{{rig.namespace}}}:state:{key}") for key in "ab"]
    assert stored == [changed % 2, unchanged]


def test_a_job_deletes_state_and_gives_it_an_expiry(rig: Rig):
    rig.start(functions(rig, tidy={"write": ["a", "b"]}))
    for key in "ab":
        rig.cli("state", "set", key, "5")

    rig.cli("enqueue", "tidy", "{}", "--wait")

    assert (rig.state("a"), rig.state("b")) == (None, 5)
    assert 0 < rig.redis.ttl(f"{{{rig.namespace}}}:state:b") <= 3600


@pytest.mark.parametrize("copy", ["esm", "commonjs"])
def test_the_errors_of_either_copy_of_the_package_end_a_job_as_they_say(rig: Rig, copy):
    retry = {"attempts": 5, "delay": "1h", "max_delay": "1h"}
    rig.start(functions(rig, fail={"id": "${payload.kind}", "retry": retry}))

    rig.publish({"kind": "Defer", "copy": copy}, type="fail")

    assert dead_error(rig) == "no such account"
    assert notes(rig, "runs") == [[1, 0, None], [1, 1, "deferred"], [2, 1, "retried"]]


def test_a_failure_names_its_cause_and_no_other_field_of_the_error(rig: Rig):
    functions(rig, throws={}, unavailable={}, missing={})

    error = tried(rig, "throws", {}, expect=1)["error"]

    assert "TypeError: outer \ufffd\n    at " in error
    assert "caused by: Error: inner" in error
    assert "secret" not in error
    assert tried(rig, "unavailable", {}, expect=1)["outcome"] == "unavailable"
    assert "no function for missing" in tried(rig, "missing", {}, expect=1)["error"]


def test_a_job_fails_if_a_checkpoint_or_a_defer_would_lose_its_changes(rig: Rig):
    rig.start(
        functions(rig, loses={"id": "${payload.change} ${payload.by}", "write": ["k"]}, echo={})
    )
    cases = [(change, by) for change in ("state", "enqueue") for by in ("save", "defer")]

    for change, by in [*cases, ("state", "plain defer")]:
        rig.publish({"change": change, "by": by}, type="loses")
        assert "checkpoint" in dead_error(rig)


def test_a_fan_in_gives_its_last_job_the_results_of_its_children(rig: Rig):
    heard = listen(rig)
    rig.start(functions(rig, parent={}, echo={}, report={"publish_to": ["amq.topic"]}))

    rig.publish({}, type="parent")

    assert rig.amqp.take(heard)[0].payload == [{"n": 1}, {"n": 2}]


def test_an_error_among_the_results_of_a_batch_fails_only_its_job(rig: Rig):
    heard, size = listen(rig), {"size": 3, "wait": "20s"}
    job = {"batch": size, "write": ["${payload.key}"], "publish_to": ["amq.topic"]}
    daemon = rig.start(functions(rig, batch=job))
    bodies = [f'{{"key": "{key}", "n": 12345678901234567890}}' for key in ("a", "bad", "c")]

    rig.amqp.publish_all(rig.queue, [body.encode() for body in bodies], type="batch")

    assert dead_error(rig) == "no title"
    daemon.wait_settled("done", 2)
    assert [message.payload for message in rig.amqp.take(heard, 2)] == [bodies[0], bodies[2]]
    assert (rig.amqp.depth(heard), rig.state("a"), rig.state("c")) == (0, 0, 2)


def test_nothing_that_the_program_prints_or_reads_disturbs_large_replies(rig: Rig):
    daemon = rig.start(functions(rig, noise={}, large={"write": ["k${payload.n}"]}))
    rig.cli("enqueue", "noise", "{}", "--wait")
    daemon.wait_log("noise from a thread")
    daemon.wait_log("noise from a subprocess")

    rig.amqp.publish_all(rig.queue, [{"n": n} for n in range(60)], type="large")

    daemon.wait_settled("done", 60, job_name="large")
    assert all(rig.state(f"k{n}") == "é" * 200_000 + str(n) for n in range(60))
    assert daemon.logs("noise from", stream="stdout") == []


def test_the_process_answers_its_jobs_and_exits_when_its_stdin_closes(rig: Rig):
    functions(rig, echo={})
    # These are no pipes, so the package must do without moving them.
    jobs, replies = rig.folder / "jobs", rig.folder / "replies"
    jobs.write_text('{"seq":1,"job":"large","payload":{"n":1},"state":{},"keys":{"write":["k"]}}\n')

    with jobs.open() as stdin, replies.open("w") as stdout:
        command = ["node", "functions.mjs"]
        subprocess.run(command, cwd=rig.folder, stdin=stdin, stdout=stdout, timeout=30, check=True)

    _, _, reply = replies.read_text().splitlines()
    assert json.loads(reply) == {"seq": 1, "outcome": "done", "state": {"k": "é" * 200_000 + "1"}}
    assert notes(rig, "closed") == [True]


def test_a_program_that_listens_for_sigterm_has_time_to_clean_up(rig: Rig):
    config = functions(rig, echo={})
    config["handlers"]["app"]["env"] = {"CLEANS_UP_SLOWLY": "1"}
    daemon = rig.start(config)
    rig.publish({}, type="echo")
    daemon.wait_settled("done")

    assert daemon.stop() == 0

    assert notes(rig, "closed") == notes(rig, "cleaned") == [True]


def test_an_uncaught_error_that_no_stop_has_caused_still_ends_the_process(rig: Rig):
    daemon = rig.start(functions(rig, honours={"timeout": "100ms"}, crashes={}))
    rig.publish({}, type="honours")
    daemon.wait_settled("dead")
    dead_error(rig)

    rig.publish({}, type="crashes")

    wait_for("the crash", lambda: daemon.settled("dead", job_name="crashes"))
    assert "exit" in dead_error(rig)
