"""`status`, `lock list`, `pause`, `resume`, `cancel` and `completions`."""

import subprocess
import time

import pytest

from rig import Rig, free_port, holds_for, wait_for


def status(rig: Rig):
    [line] = rig.cli_json("status", "--json")
    return line


def locks(rig: Rig):
    """Each lock as its kind, its key, and the ids of its holders and of its waiters."""
    return [
        (lock["kind"], lock["key"], *([p["id"] for p in lock[s]] for s in ("holders", "waiters")))
        for lock in rig.cli_json("lock", "list", "--json")
    ]


def test_status_shows_the_queues_the_replicas_and_what_runs(rig: Rig):
    first, second = rig.start(rig.config(pool={"concurrency": 7})), rig.start()
    rig.publish({"reply": {"outcome": "reject", "error": "no"}})
    rig.cli("enqueue", "work", "{}", "--delay", "1h")
    rig.publish({"gate": "end"}, message_id="slow\x1b[2J")

    def seen():
        fleet = status(rig)
        [queue], replicas = fleet["queues"], fleet["replicas"]
        return (
            [queue[count] for count in ("ready", "delayed", "dead", "consumers")],
            {(replica["pid"], replica["slots"], replica["ready"]) for replica in replicas},
            [job["id"] for replica in replicas for job in replica["running"]],
        )

    replicas = {(first.process.pid, 7, True), (second.process.pid, 7, True)}
    wait_for("all of it", lambda: seen() == ([0, 1, 1, 2], replicas, ["slow\x1b[2J"]), every=0.3)
    table = rig.cli("status").stdout
    assert all(text in table for text in (rig.queue, "1/7", "0/7", r"slow\u001b[2J"))
    assert "\x1b" not in table


def test_status_shows_a_draining_replica_and_then_forgets_it(rig: Rig):
    daemon = rig.start()
    rig.publish({"gate": "end"})
    rig.handler.wait_started()

    daemon.process.terminate()
    wait_for("draining", lambda: "draining" in rig.cli("status").stdout, every=0.3)
    rig.handler.open("end")
    assert daemon.wait_exit() == 0
    wait_for("no replica", lambda: status(rig)["replicas"] == [], every=0.3)


def test_status_tells_what_it_can_while_a_server_is_down_and_fails(rig: Rig):
    rig.start()
    down = rig.config(redis={"url": f"redis://127.0.0.1:{free_port()}"})

    shown = rig.cli("status", config=down, expect=1)

    assert rig.queue in shown.stdout
    assert "Redis is not available" in shown.stderr


def test_without_redis_status_works_and_orders_say_what_they_need(rig: Rig):
    rig.config(redis=None)

    assert status(rig)["uses_redis"] is False
    for command in (["pause", rig.queue], ["cancel", "work", "x"], ["lock", "list"]):
        assert "redis.url" in rig.cli(*command, expect=2).stderr


def test_lock_list_shows_holders_and_the_line_in_order_most_contended_first(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(write=["${payload.key}"], read=["fees"])}))
    for count, key in enumerate(("calm", "hot"), 1):
        rig.publish({"key": key, "gate": "end"}, message_id=f"has-{key}")
        rig.handler.wait_started(count)
    rig.publish({"key": "hot"}, message_id="first")
    wait_for("a waiter", lambda: locks(rig)[0][3] == ["first"])
    rig.publish({"key": "hot"}, message_id="second")
    wait_for("two waiters", lambda: len(locks(rig)[0][3]) == 2)

    hot, *others = locks(rig)
    assert hot == ("key", "hot", ["has-hot"], ["first", "second"])
    assert sorted(others) == [
        ("key", "calm", ["has-calm"], []),
        ("key", "fees", ["has-calm", "has-hot"], []),
    ]
    rows = [row.split()[:5] for row in rig.cli("lock", "list", "ho").stdout.splitlines()[1:]]
    assert rows[:2] == [
        ["hot", "holds", "write", "work", "has-hot"],
        ["hot", "waits", "write", "work", "first"],
    ]
    assert len(rows) == 3
    rig.handler.open("end")
    wait_for("no lock", lambda: locks(rig) == [])


def test_lock_list_shows_limits_and_an_id_that_a_copy_waits_for(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(id="${payload.id}", limit={"running": 1})}))
    rig.publish({"id": "a", "gate": "end"})
    rig.handler.wait_started()
    assert locks(rig) == [("limit", "work", ["a"], [])]

    rig.publish({"id": "a"})
    rig.publish({"id": "b"})

    expected = [("id", "work a", ["a"], ["a"]), ("limit", "work", ["a"], ["b"])]
    wait_for("both waiters", lambda: sorted(locks(rig)) == expected)


def test_a_pause_reaches_every_replica_and_outlives_them(rig: Rig):
    replicas = [rig.start(), rig.start()]
    rig.publish({"name": "running", "gate": "end"})
    rig.handler.wait_started()
    wait_for("both reports", lambda: len(status(rig)["replicas"]) == 2)

    assert "on 2 replicas" in rig.cli("pause", rig.queue).stderr
    rig.amqp.publish_all(rig.queue, [{"name": "later"}] * 5)
    rig.handler.open("end")
    rig.handler.wait_finished(name="running")
    assert all(replica.is_ready() for replica in replicas)
    assert [replica.stop() for replica in replicas] == [0, 0]
    rig.start()
    holds_for("no job to start", lambda: not rig.handler.started("later"), 1)
    assert status(rig)["queues"][0]["paused"] is True

    rig.cli("resume", rig.queue)
    rig.handler.wait_finished(5, "later")


def test_cancel_stops_a_running_job_which_commits_nothing(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(write=["total"])}))
    rig.publish({"gate": "never", "add": 100}, message_id="stuck")
    rig.handler.wait_started()
    rig.publish({"add": 1})

    rig.cli("cancel", "work", "stuck")

    daemon.wait_settled("cancelled")
    daemon.wait_settled("done")
    assert (rig.state("total"), rig.amqp.depth(rig.dead_queue)) == (1, 0)


def test_cancel_drops_a_job_that_arrives_later_unless_it_is_undone(rig: Rig):
    for name in ("dropped", "spared"):
        rig.cli("cancel", "work", name)
        rig.cli("enqueue", "work", f'{{"name": "{name}"}}', "--id", name)
    rig.cli("cancel", "work", "spared", "--undo")
    assert [cancel["id"] for cancel in status(rig)["latest_cancels"]] == ["dropped"]
    expires = rig.redis.zscore(f"{{{rig.namespace}}}:cancelled", "work dropped") / 1000
    assert expires > time.time() + 30.5 * 24 * 3600

    daemon = rig.start()

    daemon.wait_settled("cancelled")
    daemon.wait_settled("done")
    assert [run.name for run in rig.handler.started()] == ["spared"]


def test_a_million_cancels_may_stand_and_a_replica_follows_each_change(rig: Rig):
    first_end = int(time.time() + 24 * 3600) * 1000
    add = "for n = ARGV[1], ARGV[2] do redis.call('ZADD', KEYS[1], ARGV[3] + n, 'work ' .. n) end"
    rig.private_redis()
    for first in range(1, 1_000_000, 111_111):
        rig.redis.eval(add, 1, f"{{{rig.namespace}}}:cancelled", first, first + 111_110, first_end)
    daemon = rig.start(rig.config())
    rig.cli("cancel", "work", "last")

    assert "1000000" in rig.cli("cancel", "work", "more", expect=1).stderr
    for id in ("1", "500000", "999999", "last", "more"):
        rig.publish({"name": id}, message_id=id)
    daemon.wait_settled("cancelled", 4)
    daemon.wait_settled("done")

    rig.cli("cancel", "work", "7", "--undo")
    rig.cli("cancel", "work", "more")

    def has_run_7():
        rig.publish({"name": "7"}, message_id="7")
        return daemon.settled("done") > 1

    wait_for("the replica to follow the undo", has_run_7, every=0.5)


def test_a_misspelt_name_is_refused_with_the_right_ones(rig: Rig):
    assert rig.queue in rig.cli("pause", "wrok", expect=2).stderr
    assert "work" in rig.cli("cancel", "wrok", "1", expect=2).stderr


@pytest.mark.parametrize(("typed", "offered"), [("dead rep", "replay"), ("cancel --u", "--undo")])
def test_bash_completes_commands_and_options(rig: Rig, typed, offered):
    script = rig.cli("completions", "bash", config=rig.folder / "missing.toml").stdout
    script += f"COMP_WORDS=(leasehold {typed}); COMP_CWORD=2\n"
    script += '_leasehold "${COMP_WORDS[0]}" "${COMP_WORDS[2]}" "${COMP_WORDS[1]}"\n'
    script += 'echo "${COMPREPLY[@]}"\n'

    completed = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)

    assert completed.stdout.split() == [offered]
