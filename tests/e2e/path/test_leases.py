"""A lock is a lease: holders that are cut off, frozen or dead, and a Redis that fails."""

import signal
import time

import pytest

from rig import Daemon, Rig, holds_for, process_exists, wait_for

LEASE = 3


def start(rig: Rig, queue: str | None = None, url: str | None = None, **settings) -> Daemon:
    """A replica whose job writes `k`, and has one attempt: to spend it is to die."""
    defaults = {"write": ["k"], "lease": f"{LEASE}s", "retry": {"attempts": 1}}
    job = rig.job(queue=queue or rig.queue, **defaults | settings)
    return rig.start(rig.config(jobs={"work": job}, redis={"url": url or rig.redis_url}))


def last_seen_alive(pid: int) -> float:
    looks = [time.time()]
    wait_for(
        "the holder to go",
        lambda: looks.append(time.time()) or not process_exists(pid),
        every=0.005,
    )
    return looks[-2]


def wait_in_line(rig: Rig) -> None:
    wait_for("a waiter", lambda: rig.redis.exists(f"{{{rig.namespace}}}:line:lock:k"))


def test_a_job_that_outlasts_its_lease_keeps_its_key(rig: Rig):
    daemon = start(rig, lease="1500ms")

    rig.amqp.publish_all(rig.queue, [{"sleep": 3.5, "add": 1}] * 2)

    daemon.wait_settled("done", 2)
    assert (rig.state("k"), rig.handler.most_at_once(), len(rig.handler.started())) == (2, 1, 2)


def test_a_holder_cut_off_from_redis_is_gone_before_the_next_one_starts(rig: Rig):
    link, other = rig.proxy(rig.redis_url), rig.new_queue("other")
    cut_off = start(rig, url=link.url)
    start(rig, other)
    rig.publish({"name": "holder", "gate": "go", "ignore_term": True, "add": 1})
    [holder] = rig.handler.wait_started()
    rig.amqp.publish(other, {"name": "next", "add": 10})
    wait_in_line(rig)

    link.silence()

    alive_until = last_seen_alive(holder.pid)
    [successor] = rig.handler.wait_finished(name="next")
    assert alive_until < successor.started
    assert successor.job["fence"] > holder.job["fence"]
    link.restore()
    rig.handler.open("go")
    cut_off.wait_settled("done")
    assert (rig.state("k"), cut_off.metric("leases_lost_total")) == (11, 1)


def test_a_frozen_holder_commits_nothing_and_runs_again(rig: Rig):
    other = rig.new_queue("other")
    frozen, awake = start(rig), start(rig, other)
    rig.publish({"name": "holder", "gate": "go", "add": 1})
    rig.handler.wait_started()

    frozen.signal(signal.SIGSTOP)
    rig.handler.open("go")
    rig.handler.wait_finished(name="holder")
    rig.amqp.publish(other, {"add": 10})
    awake.wait_settled("done")
    frozen.signal(signal.SIGCONT)

    frozen.wait_settled("done")
    assert [run.job["state"]["k"] for run in rig.handler.started("holder")] == [None, 10]
    assert rig.state("k") == 11


@pytest.mark.parametrize("victim", ["holder", "waiter"])
def test_a_dead_replica_is_out_of_the_way_within_a_lease(rig: Rig, victim):
    queues = {name: rig.new_queue(name) for name in ("holder", "waiter", "last")}
    daemons = {name: start(rig, queue) for name, queue in queues.items()}
    rig.amqp.publish(queues["holder"], {"gate": "go"})
    rig.handler.wait_started()
    if victim == "waiter":
        rig.amqp.publish(queues["waiter"], {})
        wait_in_line(rig)

    daemons[victim].kill()
    died = time.time()
    rig.amqp.publish(queues["last"], {"name": "last"})
    rig.handler.open("go")

    [last] = rig.handler.wait_started(name="last")
    assert LEASE / 2 < last.started - died < LEASE + 1


@pytest.mark.parametrize("fault", ["refuse", "silence"])
def test_jobs_wait_out_an_outage_and_spend_no_attempt(rig: Rig, fault):
    link = rig.proxy(rig.redis_url)
    daemon = start(rig, url=link.url)

    getattr(link, fault)()
    rig.amqp.publish_all(rig.queue, [{"add": 1}] * 5)

    daemon.wait_unready()
    holds_for("nothing runs", lambda: not rig.handler.started() and daemon.is_live(), 1)
    assert (daemon.metric("redis_up"), daemon.metric("jobs_running")) == (0, 0)
    link.restore()
    daemon.wait_settled("done", 5)
    assert rig.state("k") == 5
    assert daemon.is_ready()


def test_a_commit_whose_answer_is_lost_is_made_once(rig: Rig):
    link = rig.proxy(rig.redis_url)
    daemon = start(rig, url=link.url, lease="1m")
    link.slow(0.5)
    # With no id, only the commit's receipt keeps the job from being run again.
    rig.publish({"add": 1})
    wait_for("the commit", lambda: rig.state("k"), every=0.005)

    link.cut()
    link.restore()

    daemon.wait_settled("done")
    assert (rig.state("k"), len(rig.handler.started())) == (1, 1)


def test_a_redis_restarted_empty_stops_the_holder_and_tokens_still_rise(rig: Rig):
    server = rig.private_redis()
    daemon = start(rig)
    rig.publish({"gate": "go", "add": 1})
    rig.handler.wait_started()

    server.restart()

    first, second = rig.handler.wait_started(2)
    assert not process_exists(first.pid)
    assert second.job["fence"] > first.job["fence"]
    rig.handler.open("go")
    daemon.wait_settled("done")
    assert rig.state("k") == 1


def test_a_full_redis_lets_holders_finish_and_makes_new_jobs_wait(rig: Rig):
    rig.private_redis()
    daemon = start(rig, write=["${payload.name}"])
    rig.publish({"name": "holder", "gate": "go", "add": 1})
    rig.handler.wait_started()

    rig.redis.config_set("maxmemory", 1)
    daemon.wait_unready()
    rig.publish({"name": "new", "add": 1})

    holds_for("only the holder runs", lambda: len(rig.handler.started()) == 1, LEASE + 0.5)
    rig.handler.open("go")
    daemon.wait_settled("done")
    assert (rig.state("holder"), rig.state("new")) == (1, None)
    assert daemon.logs("out of memory")
    rig.redis.config_set("maxmemory", 0)
    daemon.wait_settled("done", 2)
    assert (rig.state("new"), daemon.metric("leases_lost_total")) == (1, 0)


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-lru"])
def test_a_policy_that_can_evict_locks_is_warned_of(rig: Rig, policy):
    rig.private_redis(f"maxmemory 100mb\nmaxmemory-policy {policy}")

    warnings = start(rig).logs("maxmemory-policy")

    assert [policy in line["message"] for line in warnings] == [True] * (policy == "allkeys-lru")


def test_a_namespace_in_an_unknown_format_is_refused_and_left_alone(rig: Rig):
    meta = f"{{{rig.namespace}}}:meta"
    rig.redis.hset(meta, "format", "99")

    daemon = rig.start(rig.config(jobs={"work": rig.job(write=["k"])}), ready=False)

    assert daemon.wait_exit() == 1
    assert "format 99" in daemon.output()
    assert "format 99" in rig.cli("state", "set", "k", "1", expect=1).stderr
    assert rig.redis.keys(f"{{{rig.namespace}}}:*") == [meta]
    assert rig.redis.hgetall(meta) == {"format": "99"}


def test_many_readers_of_a_large_value_all_get_it(rig: Rig):
    value = "x" * 1_000_000
    daemon = start(rig, write=[], read=["k"], lease="30s")
    rig.redis.set(f"{{{rig.namespace}}}:state:k", f'"{value}"')

    rig.amqp.publish_all(rig.queue, [{}] * 30)

    daemon.wait_settled("done", 30)
    assert [run.job["state"]["k"] == value for run in rig.handler.started()] == [True] * 30
