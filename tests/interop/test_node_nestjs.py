"""A NestJS service under `leasehold/nestjs`, called by Nest's own client."""

import json
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from node_project import (
    APPS,
    PACKAGE,
    TSC,
    dead_error,
    from_guide,
    handler,
    install,
    notes,
    run,
    wait_notes,
)

from rig import Rig, published, wait_for

ADMIN = {"role": "admin"}
INTERNAL_ERROR = {"status": "error", "message": "Internal server error"}
REQUESTS = [
    *(["echo", value] for value in ({"a": [1, "é"]}, 0, False, "", {"err": 1, "response": 2})),
    [{"cmd": "sum", "role": "math"}, {"terms": [1, 2, 3]}],
    ["orders.paid", 1],
    *(["stream", values] for values in ([], [1], [1, 2, 3])),
    *(["refuse", error] for error in ("no such user", {"code": 404, "message": "gone"})),
    *(["piped", {"n": n}] for n in ("41", "many")),
    *([pattern, 1] for pattern in ("nothing", "odd values", "broken stream", "crash", "guarded")),
    *([pattern, 1] for pattern in ("reworded", "swallowed", "scoped", "scoped", "unknown")),
    ["guarded", 1, ADMIN],
    [{"cmd": "context"}, {"n": 1}, ADMIN],
]


@pytest.fixture(scope="module", params=["newest, as ESM", "oldest, as CommonJS"])
def built(request, tmp_path_factory) -> Path:
    """A folder with the compiled service and client."""
    folder, is_newest = tmp_path_factory.mktemp("nestjs"), request.param.startswith("newest")
    install(folder, PACKAGE if is_newest else APPS / "oldest-nestjs")
    (folder / "package.json").write_text(
        json.dumps({"type": "module" if is_newest else "commonjs"})
    )
    flags = ["--module", "esnext" if is_newest else "commonjs", "--target", "es2022", "--noCheck"]
    flags += ["--experimentalDecorators", "--esModuleInterop", "--noResolve", "--outDir", folder]
    run("node", TSC, *flags, *APPS.glob("nestjs/*.ts"), cwd=folder)
    return folder


def start(rig: Rig, built: Path, env=None, databases=None, **jobs):
    """One job takes every pattern, but for those in `jobs`."""
    base = {"queue": rig.queue, "handler": "nest", "retry": {"attempts": 2, "delay": "100ms"}}
    config = rig.config(
        queues={rig.queue: {"type_from": "${payload.pattern.cmd ?? payload.pattern}"}},
        handlers={"nest": handler(str(built / "service.js"))},
        jobs={"rest": base} | {name: base | {"type": name} | job for name, job in jobs.items()},
        databases=databases,
    )
    return rig.start(config, env=env)


def send(rig: Rig, built: Path, *requests, queue: str | None = None):
    arguments = rig.amqp.url, queue or rig.queue, json.dumps(requests)
    printed = run("node", built / "client.js", *arguments, cwd=rig.folder).splitlines()
    return json.loads(next(line for line in printed if line.startswith("[{")))


def refusal(message: str):
    return {"values": [], "error": {"status": "error", "message": message}}


def test_a_caller_gets_the_same_values_and_errors_as_under_nests_own_transport(rig, built):
    own_queue = rig.new_queue("own")
    command = ["node", built / "service.js", rig.amqp.url, own_queue]
    with subprocess.Popen(command, cwd=rig.folder) as own:
        try:
            daemon = start(rig, built)
            wait_for("Nest's own consumer", lambda: rig.amqp.consumers(own_queue))
            expected = send(rig, built, *REQUESTS, queue=own_queue)
        finally:
            own.kill()

    answers = send(rig, built, *REQUESTS)

    assert list(zip(REQUESTS, answers, strict=True)) == list(zip(REQUESTS, expected, strict=True))
    assert answers[REQUESTS.index(["stream", [1, 2, 3]])] == {"values": [1, 2, 3]}
    assert answers[REQUESTS.index(["refuse", "no such user"])] == refusal("no such user")
    assert answers[REQUESTS.index(["crash", 1])]["error"] == INTERNAL_ERROR
    letters = rig.amqp.take(rig.dead_queue, 6)
    errors = {letter.payload["pattern"]: letter.headers["leasehold-error"] for letter in letters}
    assert errors.keys() == {"crash", "piped", "reworded", "swallowed", "unknown", "orders.paid"}
    assert "Error: a secret cause\n    at " in errors["crash"]
    daemon.wait_settled("done", len(REQUESTS) - len(letters))
    assert daemon.settled("retried") == 0
    # Nest 10 has no wildcards to compare with.
    keys = ["orders.7.paid", "orders.7.paid.by.card"]
    assert send(rig, built, *([key, 1] for key in keys)) == [{"values": [key]} for key in keys]


def test_an_event_ends_as_its_handler_has_acked_nacked_or_thrown(rig, built):
    daemon = start(rig, built)
    # By pattern and data: the attempts that it takes, and the error of its dead letter.
    failures = {
        ("event", "throws"): (2, "the event has failed"),
        ("event", "refuses"): (2, "RpcException: { code: 7 }"),
        ("event", "streams an error"): (2, "the stream has failed"),
        ("event", "nacks"): (2, "nacked"),
        ("event", "rejects"): (1, "nacked"),
        ("event", "nacks later"): (1, "nacked"),
        ("event", "acks and throws"): (1, "the event has failed"),
        ("filtered event", ""): (2, "the filter has swallowed this"),
        ("unknown", ""): (2, "no Nest handler has the pattern unknown"),
    }

    for pattern, data in [("event", "acks"), *failures]:
        rig.publish({"pattern": pattern, "data": data})

    for letter in rig.amqp.take(rig.dead_queue, len(failures)):
        attempts, error = failures[letter.payload["pattern"], letter.payload["data"]]
        assert letter.headers["leasehold-attempts"] == attempts, letter.payload
        assert error in letter.headers["leasehold-error"]
    daemon.wait_settled("done", 1)
    assert [again for how, again in notes(rig, "events") if how == "nacks"] == [False, True]
    assert daemon.stop() == 0
    assert notes(rig, "shutdown") == [True]


def test_an_event_lasts_until_a_later_call_acks_it(rig, built):
    daemon = start(rig, built)
    rig.amqp.publish_all(rig.queue, [{"pattern": "acked together", "data": False}] * 2)
    wait_notes(rig, "together", 2)
    assert send(rig, built, ["echo", 1]) == [{"values": [1]}]
    daemon.wait_settled("done", 1)

    rig.publish({"pattern": "acked together", "data": True})

    daemon.wait_settled("done", 4)


def test_a_service_keeps_its_own_serializer_and_deserializer(rig, built):
    answers = rig.new_queue("answers")
    rig.amqp.declare(answers, "classic")
    start(rig, built, {"OWN_FORMAT": "yes"})

    rig.publish(b"not JSON", type="echo", reply_to=answers, correlation_id="c-1")

    assert rig.amqp.take(answers)[0].payload == {"answer": "not JSON"}


def test_an_events_job_ends_only_when_all_its_handlers_have(rig, built):
    daemon = start(rig, built, several={"retry": {"attempts": 1}})

    rig.publish({"pattern": "several", "data": "fails"})
    assert "the first has failed" in dead_error(rig)
    assert sorted(notes(rig, "several")) == [[it, "fails"] for it in ("first", "scoped", "slow")]

    # A message that is not Nest's has the job's name as its pattern.
    rig.cli("enqueue", "several", '"plain"')
    daemon.wait_settled("done")
    assert sorted(notes(rig, "several")[3:]) == [
        [it, "plain"] for it in ("first", "scoped", "slow")
    ]


def test_a_request_commits_only_if_it_succeeds_and_can_throw_leaseholds_errors(rig, built):
    start(rig, built, add={"write": ["total"]})

    answers = send(rig, built, ["add", 5], ["add", 0], ["add", -1])

    reworded = {"values": [], "error": {"code": 418, "was": "too little"}}
    assert answers == [{"values": [5]}, refusal("nothing to add"), reworded]
    assert rig.state("total") == 5


def test_a_caller_gets_an_error_if_the_daemon_ends_its_job(rig, built):
    start(rig, built, waits={"id": "${payload.data}"}, late={"timeout": "500ms"})

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send, rig, built, ["waits", "cancelled"], ["late", 1])
        wait_notes(rig, "waits")
        rig.cli("cancel", "waits", "cancelled")
        cancelled, late = sending.result()

    assert cancelled == refusal("the job was cancelled")
    assert "timed out" in late["error"]["message"]


def test_a_handler_commits_in_its_jobs_transaction(rig, built, database):
    database.sql("CREATE TABLE entries (id text)")
    job, env = {"id": "${payload.data}", "database": "main"}, {"DATABASE_URL": database.url}
    start(rig, built, env, {"main": {"url": database.url}}, enter=job)

    answers = send(rig, built, ["enter", "good"], ["enter", "bad"])

    assert answers == [{"values": [{"data": 1}]}, refusal("not that one")]
    assert send(rig, built, ["enter", "good"]) == answers[:1]
    assert database.sql("SELECT id FROM entries") == [("good",)]


def test_a_caller_never_takes_a_handler_that_fails_after_its_commit_for_one_that_returned_null(
    rig, built, database
):
    database.sql("CREATE TABLE entries (id text)")
    job, env = {"id": "${payload.data}", "database": "main"}, {"DATABASE_URL": database.url}
    start(rig, built, env, {"main": {"url": database.url}}, enter=job)
    lost = refusal("the job has committed, but has given no response")
    lost["error"]["committed"] = True
    expected = {"then throws": refusal("too late"), "then defers": lost, "then dies": lost}

    # The second request with an id is a duplicate.
    for _ in range(2):
        assert {entry: send(rig, built, ["enter", entry])[0] for entry in expected} == expected

    assert database.sql("SELECT id FROM entries") == [(entry,) for entry in expected]


def test_the_nestjs_example_compiles_and_answers_its_client(rig: Rig):
    config = published.example(rig, "nestjs")
    install(rig.folder)
    run("node", TSC, cwd=rig.folder)
    daemon = rig.start(config)

    printed = run("node", "dist/client.js", rig.amqp.url, rig.queue, cwd=rig.folder)

    assert "{ amount: 250, fee: 3 }" in printed
    assert "{ status: 'error', message: 'the amount must be above 0' }" in printed
    daemon.wait_settled("done", 3)
    assert rig.state("account:ada") == 5

    # The guide's config has one job for every pattern, on a queue that exists.
    assert daemon.stop() == 0
    guide = from_guide("toml", "[jobs.billing]").replace("queues.billing", f"queues.{rig.queue}")
    rig.start(rig.config(**tomllib.loads(guide.replace('"billing"', f'"{rig.queue}"'))))
    assert "fee: 3" in run("node", "dist/client.js", rig.amqp.url, rig.queue, cwd=rig.folder)
