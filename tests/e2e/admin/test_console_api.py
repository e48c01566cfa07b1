"""The console's API and its guards. tests/console has the page."""

import json

import pytest

from rig import Rig, wait_for
from rig.console import Console

REJECT = {"outcome": "reject", "error": "no"}
READS = ["status", "locks", "dead?queue=q", "state?key=k", "result?job=work&id=1", "unknown"]
READS += ["delayed?queue=q", "dead/page?search=s", "job?job=work&id=1", "history?key=k"]
ACTIONS = ["pause", "resume", "cancel", "dead/replay", "dead/purge", "delayed/run"]


def statuses(console: Console, headers) -> set[int]:
    reads = {console.call(route, None, headers)[0] for route in READS}
    return reads | {console.call(route, {}, headers)[0] for route in ACTIONS}


def test_the_console_is_off_unless_configured(rig: Rig):
    daemon = rig.start()

    assert daemon.get("/api/status")[0] == 404
    assert not daemon.logs("serving the console")


def test_beyond_loopback_it_needs_a_token(rig: Rig):
    config = rig.config(console={"listen": "0.0.0.0:0"})

    assert "console.token" in rig.cli("run", config=config, expect=2).stderr


@pytest.mark.parametrize("content", ["", " \n", "two\nlines", None])
def test_a_token_file_that_holds_no_token_is_refused(rig: Rig, content):
    file = rig.folder / "token"
    if content is not None:
        file.write_text(content)
    config = rig.config(console={"listen": "127.0.0.1:0", "token_file": str(file)})

    assert "console.token_file" in rig.cli("run", config=config, expect=2).stderr


def test_with_a_token_every_route_answers_401_without_it(rig: Rig):
    file = rig.folder / "token"
    file.write_text("sesame\n")
    console = Console(rig, token_file=str(file))

    assert statuses(console, {}) == {401}
    for wrong in ("Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "\xff"):
        assert statuses(console, {"Authorization": wrong}) == {401}
    right = {"Authorization": "Bearer sesame", "Host": "console.example"}
    assert console.call("status", None, right)[0] == 200
    assert "sesame" not in console.daemon.output()


def test_with_no_token_other_sites_and_other_host_names_are_refused(rig: Rig):
    console = Console(rig)

    for foreign in (
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ):
        assert statuses(console, foreign) == {403}, foreign
    assert console.call("pause", {"queue": rig.queue}, {"Content-Type": "text/plain"})[0] == 415
    for tunnel in ("localhost:8080", "[::1]:8080"):
        code, fleet = console.call("status", None, {"Host": tunnel, "Origin": f"http://{tunnel}"})
        assert (code, fleet["queues"][0]["paused"]) == (200, False)


def test_each_action_is_logged_with_its_caller(rig: Rig):
    console = Console(rig)

    for route in ACTIONS:
        request = {"job": "work", "id": "1"} if route == "cancel" else {"queue": rig.queue}
        assert console.call(route, request)[0] == 200
        line = console.daemon.wait_log("console action", action=route.split("/")[-1])
        assert request.items() <= json.loads(line["request"]).items()
        assert line["peer"].startswith("127.0.0.1:")


def test_one_of_two_letters_with_one_id_is_deleted_and_a_misspelt_filter_deletes_none(rig: Rig):
    console = Console(rig)
    for note in ("keep", "x" * 100_000):
        rig.publish({"reply": REJECT, "note": note}, message_id="same")
    console.daemon.wait_settled("dead", 2)

    def letters():
        found = console.call(f"dead?queue={rig.queue}")[1]["letters"]
        return sorted(found, key=lambda letter: letter["body_bytes"])

    small, large = letters()
    assert (len(large["body"]), large["body_truncated"]) == (32 * 1024, True)
    assert console.call("dead/purge", {"queue": rig.queue, "jbo": "other"})[0] == 422
    by_fingerprint = {"queue": rig.queue, "fingerprint": large["fingerprint"]}
    assert console.call("dead/purge", by_fingerprint)[0] == 422
    only = {"queue": rig.queue, "letter": [large["letter"]]}
    assert console.call("dead/purge", only) == (200, {"deleted": 1})
    assert letters() == [small]


def test_without_redis_it_shows_its_own_replica_and_says_what_is_missing(rig: Rig):
    console = Console(rig, {"redis": None})

    [replica] = wait_for("a replica", lambda: console.call("status")[1]["replicas"])
    assert replica["pid"] == console.daemon.process.pid
    code, answer = console.call("locks")
    assert code == 400
    assert "redis.url" in answer["error"]


def test_looking_for_delay_queues_that_do_not_exist_misleads_nothing_else(rig: Rig):
    """With few channel numbers, each is soon used again after the broker has closed it."""
    other = rig.new_queue("other")
    jobs = {"work": rig.job(), "other": rig.job(queue=other)}
    console = Console(rig, {"amqp": {"url": f"{rig.amqp.url}?channel_max=72"}, "jobs": jobs})
    rig.cli("enqueue", "other", "{}", "--delay", "5m")

    for number in range(12):
        rig.publish({"fail": 1, "after": "100ms"}, message_id=f"m{number}")
        assert all(queue["consumers"] for queue in console.get("status")["queues"])
        console.get("delayed", queue=other)
        console.get("job", job="work", id="absent")

    console.daemon.wait_settled("done", 12)
    assert len(rig.handler.started()) == 24
    assert console.daemon.metric("reconnects_total") == 0
    assert {line["message"] for line in console.daemon.logs(level="WARN", job="work")} == {
        "the attempt failed"
    }
    assert not console.daemon.logs("vanished")
