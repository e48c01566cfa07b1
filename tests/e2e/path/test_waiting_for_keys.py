"""Jobs that wait hold up no others. The simulation in src/admission has the rules and their timing;
these tests show that the daemon follows them against real servers."""

import itertools

import pytest

from rig import Daemon, Rig, holds_for, wait_for, wait_for_count


def start(rig: Rig, prefetch: int | str = "auto", **settings) -> Daemon:
    keys = {"write": ["${payload.write[*]}"], "read": ["${payload.read[*]}"]}
    job = rig.job(retry={"attempts": 1}, **keys | settings)
    return rig.start(rig.config(jobs={"work": job}, queues={rig.queue: {"prefetch": prefetch}}))


def script(name: str, write=(), read=(), **more) -> dict:
    return {"name": name, "write": list(write), "read": list(read), **more}


def wait_waiting(rig: Rig, count: int) -> None:
    def waiters() -> int:
        return sum(lock["awaited_by"] for lock in rig.cli_json("lock", "list", "--json"))

    wait_for(f"{count} waiters", lambda: waiters() == count)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("commit", ["each", "grouped"])
def test_one_replica_runs_the_jobs_of_a_key_in_order(rig: Rig, kind, commit):
    rig.amqp.declare(rig.queue, kind)
    daemon = start(rig, commit=commit)

    for burst in range(1, 4):
        rig.amqp.publish_all(rig.queue, [script(n, write="k", add=1) for n in range(300)])
        daemon.wait_settled("done", 300 * burst)

    assert [run.name for run in rig.handler.started()] == [*range(300)] * 3


def test_a_waiting_writer_holds_back_later_readers_who_then_start_together(rig: Rig):
    other = rig.new_queue("other")
    start(rig)
    rig.start(rig.config(jobs={"work": rig.job(queue=other, write=["k"])}))
    rig.publish(script("first", read="k", gate="first"))
    rig.handler.wait_started(name="first")
    rig.amqp.publish(other, {"name": "writer", "add": 1})
    wait_waiting(rig, 1)

    rig.amqp.publish_all(rig.queue, [script("later", read="k", gate="later")] * 6)

    wait_waiting(rig, 7)
    assert not rig.handler.started("later")
    rig.handler.open("first")
    later = rig.handler.wait_started(6, name="later")
    assert [run.job["state"] for run in later] == [{"k": 1}] * 6


@pytest.mark.parametrize("commit", ["each", "grouped"])
def test_a_command_gets_a_key_that_a_replica_keeps_busy(rig: Rig, commit):
    start(rig, commit=commit)
    rig.amqp.publish_all(rig.queue, [script("busy", write="k", sleep=0.01)] * 3000)
    rig.handler.wait_finished(20)

    rig.cli("state", "set", "k", "7")

    assert len(rig.handler.started()) < 3000, "it was served only as the jobs ran out"
    wait_for("the jobs to see it", lambda: rig.handler.started()[-1].job["state"] == {"k": 7})


def test_a_stuck_key_does_not_stall_the_other_keys_of_its_waiters(rig: Rig):
    start(rig)
    rig.publish(script("stuck", write="a", gate="never"))
    rig.handler.wait_started()

    rig.amqp.publish_all(rig.queue, [script("both", write="ab")] * 300 + [script("b", write="b")])

    rig.handler.wait_finished(name="b")
    assert not rig.handler.started("both")


def test_jobs_that_name_their_keys_in_opposite_orders_do_not_deadlock(rig: Rig):
    for _ in range(3):
        start(rig)
    pairs = list(itertools.permutations("abcd", 2)) * 25

    rig.amqp.publish_all(rig.queue, [script("pair", write=pair, add=1) for pair in pairs])

    wait_for("every sum", lambda: [rig.state(key) for key in "abcd"] == [150] * 4)


def test_a_waiter_gets_its_key_though_nothing_announces_that_it_is_free(rig: Rig):
    other = rig.new_queue("other")
    for queue, lease in ((rig.queue, "1h"), (other, "2s")):
        rig.start(rig.config(jobs={"work": rig.job(queue=queue, write=["k"], lease=lease)}))
    rig.publish({"name": "holder", "gate": "go"})
    rig.handler.wait_started()
    rig.amqp.publish(other, {"name": "waiter"})
    wait_waiting(rig, 1)

    rig.daemons[0].kill()
    holds_for("the waiter waits", lambda: not rig.handler.started("waiter"), 0.2)
    assert rig.redis.delete(f"{{{rig.namespace}}}:lock:k")

    rig.handler.wait_started(name="waiter")


def test_a_modest_backlog_is_held_and_only_its_head_stands_in_redis(rig: Rig):
    daemon = start(rig)
    rig.publish(script("hot", write=["hot"], gate="go"))
    rig.handler.wait_started()

    rig.amqp.publish_all(rig.queue, [script("hot", write=["hot"])] * 300 + [script("cold")])

    rig.handler.wait_finished(name="cold")
    wait_waiting(rig, 300)
    assert not rig.redis.exists(f"{{{rig.namespace}}}:line:lock:hot")
    rig.handler.open("go")
    daemon.wait_settled("done", 302)
    assert daemon.settled("deferred") == 0


def test_cold_jobs_get_past_thousands_on_a_stuck_key_which_then_all_run_once(rig: Rig):
    rig.amqp.declare(rig.queue)
    hot = [script("hot", write=["hot"], add=1, gate="go")] * 2500
    rig.amqp.publish_all(rig.queue, hot + [script("cold", write=[n]) for n in range(20)])

    daemon = start(rig, commit="grouped")

    rig.handler.wait_finished(20, "cold", timeout=90)
    wait_for("deferrals to be confirmed", lambda: daemon.settled("deferred"))
    rig.handler.open("go")
    wait_for_count("commits", lambda: rig.state("hot") or 0, 2500, timeout=60)
    assert len(rig.handler.started("hot")) == 2500


def test_new_tenants_get_past_thousands_that_wait_for_their_rate(rig: Rig):
    rig.amqp.declare(rig.queue)
    old = [{"name": "old", "tenant": n // 2} for n in range(4000)]
    rig.amqp.publish_all(rig.queue, old + [{"name": "new", "tenant": -n} for n in range(1, 21)])

    rig.start(rig.config(jobs={"work": rig.job(limit={"key": "${payload.tenant}", "rate": "1/h"})}))

    rig.handler.wait_finished(20, "new", timeout=90)
    assert len(rig.handler.wait_finished(2000, "old")) == 2000


def test_a_type_that_is_full_holds_up_no_other_on_its_queue(rig: Rig):
    jobs = {name: rig.job(type=name, concurrency=1) for name in ("slow", "other")}
    rig.start(rig.config(jobs=jobs))

    rig.amqp.publish_all(rig.queue, [{"gate": "never"}] * 100, type="slow")
    rig.publish({"name": "other"}, type="other")

    rig.handler.wait_finished(name="other")


def test_past_max_wait_a_job_waits_in_the_broker_and_keeps_its_attempt_and_its_age(rig: Rig):
    daemon = start(rig, max_wait="300ms")
    rig.publish(script("holder", write="k", gate="go"))
    rig.handler.wait_started()
    rig.publish(script("old", write="k"))
    wait_for("a deferral", lambda: daemon.settled("deferred"))

    # From now on both stay, and the old one comes back after the young one has come.
    config = rig.config(jobs={"work": rig.job(write=["${payload.write[*]}"], max_wait="1h")})
    daemon.reconfigure(config)
    daemon.wait_metric("config_reloads_total", 1, result="applied")
    rig.publish(script("young", write="k"))
    wait_waiting(rig, 2)
    rig.handler.open("go")

    runs = rig.handler.wait_finished(3)
    assert [(run.name, run.attempt) for run in runs] == [("holder", 1), ("old", 1), ("young", 1)]
