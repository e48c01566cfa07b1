"""`then`: one job that runs when all of a reply's follow-ups have ended. And `on_dead`."""

import time

import pytest

from rig import wait_for

NAMES = ("parent", "child", "report")


def configure(rig, **changes):
    jobs = {name: rig.job(type=name, retry={"attempts": 1}) for name in NAMES}
    jobs["parent"]["remember"] = "1h"
    jobs["report"]["write"] = "reports"
    for name, change in changes.items():
        jobs[name] = jobs.get(name, rig.job(type=name)) | change
    return rig.config(jobs=jobs, locks={"lease": "1s"})


def fan_out(rig, children, report=None, message_id="p"):
    enqueue = [{"job": "child", "id": f"c{n}", "payload": it} for n, it in enumerate(children)]
    then = {"job": "report", "payload": {"name": "report", "add": 1, **(report or {})}}
    rig.publish({"reply": {"enqueue": enqueue, "then": then}}, type="parent", message_id=message_id)


def fan_ins(rig):
    return rig.redis.keys(f"{{{rig.namespace}}}:children:*")


def seconds_left(rig, key):
    return rig.redis.zscore(f"{{{rig.namespace}}}:expiries", key) / 1000 - time.time()


def test_then_waits_for_every_kind_of_ending_and_gets_each_in_order(rig):
    daemon = rig.start(configure(rig))
    rig.cli("cancel", "child", "c2")
    children = [{"gate": "last", "reply": {"result": {"rows": 7}}}, {"fail": 1}, {"gate": "no"}, {}]
    fan_out(rig, children)
    for outcome in ("done", "dead", "cancelled"):
        daemon.wait_settled(outcome, job_name="child")
    assert not rig.handler.started("report")
    progress = "3 of 4 children have ended, 1 cancelled, 1 dead, 1 done; its `then` job waits"
    assert progress in rig.cli("job", "parent", "p").stdout

    rig.handler.open("last")
    daemon.wait_settled("done", job_name="report")
    assert rig.handler.started("report")[0].job["children"] == [
        {"job": "child", "id": "c0", "outcome": "done", "result": {"rows": 7}},
        {
            "job": "child",
            "id": "c1",
            "outcome": "dead",
            "result": None,
            "error": "failed attempt 1",
        },
        {"job": "child", "id": "c2", "outcome": "cancelled", "result": None},
        {"job": "child", "id": "c3", "outcome": "done", "result": None},
    ]

    fan_out(rig, children)
    daemon.wait_settled("duplicate", job_name="parent")
    daemon.wait_metric("held_bytes", 0)
    assert (rig.state("reports"), daemon.settled("done", job_name="child")) == (1, 2)
    assert rig.cli_json("job", "parent", "p", "--json")[0]["found"][-1] == {
        "state": "parent",
        "children": 4,
        "ended": 4,
        "outcomes": {"done": 2, "dead": 1, "cancelled": 1},
        "finished": True,
    }
    [left] = fan_ins(rig)
    wait_for("it to expire within an hour", lambda: 0 < seconds_left(rig, left) <= 3600)
    assert not rig.redis.hexists(left, "0")


def test_then_runs_once_after_thousands_of_children_through_a_crash(rig):
    first, second = rig.start(configure(rig)), rig.start()
    fan_out(rig, [{"reply": {"result": n}} for n in range(2000)])
    wait_for("some children", lambda: first.settled("done", job_name="child") > 100, 90)
    first.kill()

    [report] = rig.handler.wait_finished(name="report", timeout=120)
    second.wait_metric("held_bytes", 0)
    assert [child["result"] for child in report.job["children"]] == list(range(2000))
    assert (rig.state("reports"), len(rig.handler.started("report"))) == (1, 1)


@pytest.mark.parametrize("report", [{}, {"write": None}], ids=["remembered", "not-remembered"])
@pytest.mark.parametrize("child", ["0s", "1h"])
def test_a_parent_that_is_not_remembered_has_a_then_job_for_each_run(
    rig, report, child, redis_kind
):
    rig.private_redis()
    config = configure(rig, parent={"remember": "0s"}, child={"remember": child}, report=report)
    daemon = rig.start(rig.config(jobs=config["jobs"]))

    for runs in (1, 2):
        fan_out(rig, [{"reply": {"result": n}} for n in range(3)])
        daemon.wait_settled("done", runs, job_name="report")

    daemon.wait_metric("held_bytes", 0)
    reports = rig.handler.started("report")
    assert [[it["result"] for it in run.job["children"]] for run in reports] == [[0, 1, 2]] * 2
    assert daemon.settled("done", job_name="child") == (6 if child == "0s" else 3)


def test_a_finished_fan_in_is_kept_while_its_parent_may_come_again(rig):
    config = configure(rig, parent={"publish_to": f"{rig.namespace}-events"})
    daemon = rig.start(config)
    # The parent is held for its event, as the exchange is missing.
    event = {"exchange": f"{rig.namespace}-events", "routing_key": "", "payload": 1}
    reply = {"enqueue": [{"job": "child"}], "then": {"job": "report"}, "publish": [event]}
    rig.publish({"reply": reply}, type="parent", message_id="p")
    daemon.wait_settled("done", job_name="report")
    [key] = fan_ins(rig)
    assert seconds_left(rig, key) > 30 * 24 * 3600

    with rig.amqp.channel() as channel:
        channel.exchange_declare(event["exchange"])
        wait_for("it to expire within an hour", lambda: seconds_left(rig, key) <= 3600)
        channel.exchange_delete(event["exchange"])


def test_a_fan_in_a_debounce_and_a_schedule_outlast_a_cache_in_their_redis(rig, redis_kind):
    rig.private_redis("maxmemory 8mb\nmaxmemory-policy volatile-lru\nmaxmemory-samples 64")
    jobs = configure(rig, edit={"debounce": {"quiet": "10s"}}, tick={})["jobs"]
    daemon = rig.start(rig.config(jobs=jobs, schedules={"t": {"cron": "0 0 1 1 *", "job": "tick"}}))
    fan_out(rig, [{"reply": {"result": 1}}, {"fail": 1}, {"gate": "filled"}])
    for n in (1, 2):
        rig.publish({"name": "edit", "n": n}, type="edit", message_id=str(n))
    daemon.wait_settled("deferred", 2, job_name="edit")
    rig.handler.wait_started(4)
    kinds = ("children", "parent", "burst", "counted", "schedule")
    ours = [key for kind in kinds for key in rig.redis.keys(f"{{{rig.namespace}}}:{kind}:*")]

    for n in range(600):
        rig.redis.set(f"cache:{n}", "x" * 50_000, ex=3600)

    assert rig.redis.info("stats")["evicted_keys"] > 400
    assert [rig.redis.ttl(key) for key in ours] == [-1] * 6
    assert all(seconds_left(rig, key) > 0 for key in ours)
    rig.handler.open("filled")
    [report] = rig.handler.wait_finished(name="report")
    assert [child["outcome"] for child in report.job["children"]] == ["done", "dead", "done"]
    rig.cli("delayed", "run", rig.queue)
    daemon.wait_settled("superseded")
    assert [run.payload["n"] for run in rig.handler.wait_finished(name="edit")] == [2]


def test_then_with_no_children_runs_at_once_and_keeps_them_for_a_replay(rig):
    daemon = rig.start(configure(rig))
    fan_out(rig, [], {"fail": 1})
    daemon.wait_settled("dead", job_name="report")
    rig.cli("dead", "replay", rig.queue)
    assert [run.job["children"] for run in rig.handler.wait_started(2, "report")] == [[], []]


def test_results_past_the_bound_are_left_out_and_say_so(rig):
    # A child's name is in each ending, and only its short former name in the parent's message.
    config = configure(rig) | {"bounds": {"body": "4KiB"}}
    config["jobs"]["c" * 150] = config["jobs"].pop("child") | {"formerly": "child"}
    rig.start(config)
    fan_out(rig, [{"reply": {"result": "x"}}] * 34)
    children = rig.handler.wait_started(name="report")[0].job["children"]
    cut = [child for child in children if child["result"] is None]
    assert len(children) == 34 > len(cut) > 0
    assert all(it["outcome"] == "done" and "bounds.body" in it["error"] for it in cut)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ({"enqueue": [{"job": "child"}] * 10_001, "then": {"job": "report"}}, "the most is 10000"),
        ({"then": {"job": "nobody"}}, "not a job in the config"),
    ],
)
def test_a_fan_in_that_cannot_work_fails_the_attempt_and_sends_nothing(rig, reply, error):
    rig.start(configure(rig))
    rig.publish({"reply": reply}, type="parent")
    assert error in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
    assert (len(rig.handler.started()), fan_ins(rig)) == (1, [])


def test_a_hook_hears_of_each_death_and_the_letter_stays(rig):
    config = configure(rig, child={"write": "${payload.key}"}, page={})
    daemon = rig.start(config | {"defaults": {"on_dead": "page"}})
    rig.publish({"key": "a", "fail": 1}, type="child", message_id="failing")
    rig.publish({"no": "key"}, type="child", message_id="keyless")
    daemon.wait_settled("done", 2, job_name="page")

    heard = {r.payload["id"]: r.payload for r in rig.handler.started() if r.job["job"] == "page"}
    assert heard["failing"] == {
        "job": "child",
        "id": "failing",
        "reason": "exhausted",
        "error": "failed attempt 1",
        "payload": {"key": "a", "fail": 1},
    }
    assert heard["keyless"]["reason"] == "template"
    assert len(rig.amqp.take(rig.dead_queue, 2)) == 2


def test_the_hook_of_all_jobs_is_not_its_own(rig):
    config = configure(rig, page={"write": "${payload.missing}"})
    daemon = rig.start(config | {"defaults": {"on_dead": "page"}})
    rig.publish({"fail": 1}, type="child")
    daemon.wait_settled("dead", job_name="page")
    daemon.wait_metric("held_bytes", 0)
    assert (daemon.settled("dead"), rig.amqp.depth(rig.queue)) == (2, 0)


def test_a_fan_in_that_is_open_follows_its_jobs_to_their_new_names_and_queues(rig):
    old, new = rig.new_queue("old"), rig.new_queue("new")
    daemon = rig.start(configure(rig, report={"queue": old}))
    fan_out(rig, [{"reply": {"outcome": "defer", "after": "1h"}}])
    daemon.wait_settled("deferred", job_name="child")
    daemon.stop()
    config = configure(rig, report={"queue": new, "formerly": f"report@{old}"})
    config["jobs"]["split"] = config["jobs"].pop("parent") | {"formerly": "parent"}
    rig.start(config)
    assert "0 of 1 children have ended" in rig.cli("job", "split", "p").stdout

    rig.cli("cancel", "child", "c0")
    rig.cli("delayed", "run", rig.queue)

    rig.handler.wait_finished(name="report")


def test_a_child_that_ends_while_redis_lacks_data_is_counted_once_the_data_is_back(rig):
    server = rig.private_redis()
    daemon = rig.start(configure(rig))
    rig.publish({"add": 1}, type="report")
    daemon.wait_settled("done")
    fan_out(rig, [{"gate": "go"}])
    rig.handler.wait_started(3)
    daemon.wait_settled("done", job_name="parent")
    rig.redis.save()
    whole = (server.folder / "dump.rdb").rename(rig.folder / "whole.rdb")
    server.restart()
    daemon.wait_metric("state_lost", 1)
    daemon.wait_metric("redis_up", 1)
    rig.handler.open("go")
    rig.handler.wait_finished(3)

    whole.rename(server.folder / "dump.rdb")
    server.restart()

    wait_for("the report", lambda: rig.state("reports") == 2)
