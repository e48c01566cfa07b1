"""`commit = "grouped"`: jobs that follow each other on a key commit together."""

import signal
import time

from rig import Daemon, Rig, holds_for, wait_for, wait_for_count


def start(rig: Rig, **settings) -> Daemon:
    defaults = {"id": "${payload.name}", "write": ["hot", "own:${payload.name}"]}
    job = rig.job(commit="grouped", **defaults | {"retry": {"attempts": 1}} | settings)
    return rig.start(rig.config(jobs={"work": job}))


def adds(names, **more) -> list[dict]:
    return [{"name": name, "add": 1, **more} for name in names]


def line_up(rig: Rig, daemon: Daemon, jobs: list[dict]) -> None:
    """Has the jobs wait behind a lock, so that they are all there when the key comes free."""
    rig.amqp.publish_all(rig.queue, adds(f"warm-{n}" for n in range(50)))
    daemon.wait_settled("done", 50)
    rig.cli("state", "set", "hot", "0")
    lock = f"{{{rig.namespace}}}:lock:hot"
    rig.redis.set(lock, f"outsider {round((time.time() + 600) * 1000)}")
    rig.amqp.publish_all(rig.queue, jobs)
    daemon.wait_metric("jobs_waiting", len(jobs))


def let_go(rig: Rig) -> None:
    rig.redis.delete(f"{{{rig.namespace}}}:lock:hot")


def commits(rig: Rig) -> int:
    """A record begins with the token that committed it."""
    lines = rig.cli_json("state", "export", "--records")
    return len({line["text"].split()[0] for line in lines if "record" in line})


def test_thousands_on_two_replicas_are_exact_in_few_commits_under_rising_fences(rig: Rig):
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(rig.queue, adds(range(3000)))

    start(rig)
    start(rig)

    wait_for_count("commits", lambda: rig.state("hot") or 0, 3000, timeout=60, every=0.2)
    runs = rig.handler.started()
    assert [run.job["state"]["hot"] or 0 for run in runs] == list(range(3000))
    assert [run.job["fence"] for run in runs] == sorted({run.job["fence"] for run in runs})
    assert (rig.state("hot"), rig.state("own:0"), rig.state("own:2999")) == (3000, 1, 1)
    assert commits(rig) < 3000


def test_a_member_that_fails_changes_nothing_and_a_repeated_id_runs_once(rig: Rig):
    daemon = start(rig)
    bad = {"name": "bad", "reply": {"outcome": "reject", "state": {"hot": 1000}}}
    line_up(rig, daemon, [*adds("ab"), bad, *adds("cbd"), *adds(["warm-1"])])

    let_go(rig)

    for outcome, count in {"done": 54, "dead": 1, "duplicate": 2}.items():
        daemon.wait_settled(outcome, count)
    assert [run.name for run in rig.handler.started()][50:] == ["a", "b", "bad", "c", "d"]
    assert (rig.state("hot"), rig.state("own:b")) == (4, 1)


def test_finished_members_commit_and_free_their_keys_while_one_still_runs(rig: Rig):
    daemon = start(rig)
    line_up(rig, daemon, [*adds("ab"), *adds(["slow"], gate="go"), *adds("cd")])

    let_go(rig)

    daemon.wait_settled("done", 52)
    assert rig.state("hot") == 2
    rig.handler.wait_started(name="slow")
    rig.cli("lock", "run", "--write", "own:a", "--write", "own:c", "--timeout", "20s", "--", "true")
    rig.cli("lock", "run", "--write", "hot", "--timeout", "0s", "--", "true", expect=75)
    rig.handler.open("go")
    daemon.wait_settled("done", 55)
    assert rig.state("hot") == 5


def test_no_member_is_settled_before_its_commit_and_all_run_again_if_that_fails(rig: Rig):
    link = rig.proxy(rig.redis_url)
    rig.redis_url = link.url
    daemon = start(rig, lease="4s")
    bad = {"name": "bad", "reply": {"outcome": "reject"}}
    line_up(rig, daemon, [*adds("a", gate="go"), bad, *adds("b")])
    let_go(rig)
    rig.handler.wait_started(name="a")

    link.silence()
    rig.handler.open("go")

    rig.handler.wait_finished(name="a")
    holds_for("nothing is settled", lambda: daemon.metric("jobs_total") == 50, 0.5)
    daemon.signal(signal.SIGSTOP)
    lock = f"{{{rig.namespace}}}:lock:hot"
    wait_for("the lease to end", lambda: int(rig.redis.get(lock).split()[1]) < time.time() * 1000)
    link.cut()
    link.restore()
    daemon.signal(signal.SIGCONT)
    daemon.wait_settled("done", 52)
    daemon.wait_settled("dead", 1)
    assert (rig.state("hot"), [run.attempt for run in rig.handler.started("a")]) == (2, [1, 1])


def test_a_member_that_is_cancelled_or_refused_leaves_no_trace_in_the_others(rig: Rig):
    rig.private_redis()
    daemon = start(rig)
    line_up(rig, daemon, adds(["a", "cancelled", "b", "forbidden", "c"]))
    # Behind the daemon's back, so that only the commit finds out.
    prefix = f"{{{rig.namespace}}}:"
    rig.redis.zadd(f"{prefix}cancelled", {"work cancelled": 2**50})
    writable = [f"~{prefix}[^s]*", f"~{prefix}sess*", f"~{prefix}state:hot", "%R~*"]
    writable.append(f"~{prefix}state:own:[^f]*")
    rig.redis.execute_command("ACL", "SETUSER", "default", "resetkeys", *writable)

    let_go(rig)

    for outcome, count in {"done": 53, "cancelled": 1, "dead": 1}.items():
        daemon.wait_settled(outcome, count)
    assert [rig.state(key) for key in ("hot", "own:cancelled", "own:forbidden")] == [3, None, None]
    assert "NOPERM" in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]


def test_a_group_keeps_to_its_rate(rig: Rig):
    daemon = start(rig, limit={"rate": "3/h"})

    rig.amqp.publish_all(rig.queue, adds(range(20)))

    daemon.wait_settled("done", 1)
    holds_for("one has run", lambda: len(rig.handler.started()) == 1, 0.5)


def test_check_refuses_a_group_of_optimistic_jobs(rig: Rig):
    config = rig.config(jobs={"work": rig.job(write=["k"], commit="grouped", locking="optimistic")})
    assert "jobs.work.commit" in rig.cli("check", config=config, expect=None).stderr


def test_a_slow_first_job_that_loses_its_lease_runs_again(rig: Rig):
    daemon = start(rig)
    line_up(rig, daemon, [*adds(["slow"], gate="go"), *adds("ab")])
    lock = f"{{{rig.namespace}}}:lock:hot"
    let_go(rig)
    rig.handler.wait_started(name="slow")
    # Its followers' keys have gone back, in a commit of no job.
    rig.cli("lock", "run", "--write", "own:a", "--timeout", "20s", "--", "true")

    rig.redis.delete(lock)
    rig.handler.open("go")

    daemon.wait_settled("done", 53)
    assert (rig.state("hot"), len(rig.handler.started("slow"))) == (3, 2)
