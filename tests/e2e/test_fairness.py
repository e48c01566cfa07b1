"""Who gets a key next, across replicas."""

import itertools
import time

import pytest

from rig import Rig, holds_for, wait_for


@pytest.fixture
def keyed(rig: Rig) -> dict:
    job = rig.job(write=["${payload.write[*]}"], read=["${payload.read[*]}"])
    return rig.config(jobs={"work": job})


def script(name: str, write=(), read=(), **more) -> dict:
    return {"name": name, "write": list(write), "read": list(read), **more}


def wait_waiting(rig: Rig, count: int) -> None:
    def waiters() -> int:
        return sum(len(lock["waiters"]) for lock in rig.cli_json("lock", "list", "--json"))

    wait_for(f"{count} waiters", lambda: waiters() == count)


def test_a_waiting_writer_holds_back_later_readers_who_then_start_together(rig: Rig, keyed):
    for _ in range(2):
        rig.start(keyed)
    rig.publish(script("first", read="k", gate="first"))
    rig.handler.wait_started(name="first")
    rig.publish(script("writer", write="k", add=1))
    wait_waiting(rig, 1)

    rig.amqp.publish_all(rig.queue, [script("later", read="k", gate="later")] * 6)

    wait_waiting(rig, 7)
    assert not rig.handler.started("later")
    rig.handler.open("first")
    later = rig.handler.wait_started(6, name="later")
    assert [run.job["state"] for run in later] == [{"k": 1}] * 6


def test_a_writer_starts_promptly_among_endless_readers_on_three_replicas(rig: Rig, keyed):
    for _ in range(3):
        rig.start(keyed | {"pool": {"concurrency": 4}})
    # Twelve at a time and out of step, so the key is never free; they would last for a minute.
    readers = (script("reader", read="k", sleep=0.18 + n % 5 / 100) for n in range(3000))
    rig.amqp.publish_all(rig.queue, readers)
    wait_for("readers everywhere", lambda: len({r.pid for r in rig.handler.finished()}) == 3)
    # A queue of its own, as the broker would put the writer behind the readers.
    writers = rig.new_queue("writers")
    rig.start(rig.config(jobs={"write": rig.job(queue=writers, write=["k"])}))

    sent = time.time()
    rig.amqp.publish(writers, {"name": "writer"})

    [writer] = rig.handler.wait_finished(name="writer")
    assert writer.started - sent < 1.5
    wait_for("the readers to go on", lambda: rig.handler.started()[-1].started > writer.finished)
    earlier = [run for run in rig.handler.started("reader") if run.started < writer.finished]
    assert all(run.finished < writer.started for run in earlier)


def test_a_job_with_many_keys_gets_through_streams_of_single_key_jobs(rig: Rig):
    keys, wide = "abcdef", rig.new_queue("wide")
    jobs = {key: rig.job(queue=rig.new_queue(key), write=[key]) for key in keys}
    rig.start(rig.config(jobs=jobs, pool={"concurrency": 8}))
    rig.start(rig.config(jobs={"wide": rig.job(queue=wide, write=list(keys))}))
    for number, job in enumerate(jobs.values()):
        rig.amqp.publish_all(job["queue"], [{"sleep": 0.03 + number / 200}] * 1500)
    wait_for("every stream", lambda: {r.job["job"] for r in rig.handler.finished()} == set(keys))

    rig.amqp.publish(wide, {"name": "wide"})

    rig.handler.wait_finished(name="wide")
    ran = [run.job["job"] for run in rig.handler.started()]
    assert all(ran.count(key) < 1000 for key in keys), "it ran only as the streams dried up"


def test_a_stuck_key_does_not_stall_the_other_keys_of_its_waiters(rig: Rig, keyed):
    rig.start(keyed)
    rig.publish(script("stuck", write="a", gate="never"))
    rig.handler.wait_started()
    rig.publish(script("both", write="ab"))
    wait_waiting(rig, 1)

    rig.publish(script("bystander", write="b"))

    rig.handler.wait_finished(name="bystander")
    assert not rig.handler.started("both")


def test_jobs_that_name_their_keys_in_opposite_orders_do_not_deadlock(rig: Rig, keyed):
    for _ in range(3):
        rig.start(keyed)
    pairs = list(itertools.permutations("abcd", 2)) * 25

    rig.amqp.publish_all(rig.queue, [script("pair", write=pair, add=1) for pair in pairs])

    wait_for("every sum", lambda: [rig.state(key) for key in "abcd"] == [150] * 4)


def test_a_lost_wake_up_costs_a_fraction_of_a_lease(rig: Rig):
    lease, other = 8, rig.new_queue("other")
    for queue in (rig.queue, other):
        rig.start(rig.config(jobs={"work": rig.job(queue=queue, write=["k"], lease=f"{lease}s")}))
    rig.publish({"name": "holder", "gate": "go"})
    rig.handler.wait_started()
    rig.amqp.publish(other, {"name": "waiter"})
    wait_waiting(rig, 1)

    # The key comes free, and no script runs that could announce it.
    rig.daemons[0].kill()
    holds_for("the waiter waits", lambda: not rig.handler.started("waiter"), 0.2)
    freed = time.time()
    assert rig.redis.delete(f"{{{rig.namespace}}}:lock:k")

    [waiter] = rig.handler.wait_started(name="waiter")
    assert waiter.started - freed < lease / 2
