"""`debounce`: of a burst of jobs on a key, only the last runs, and the last job runs last."""

import base64
import hashlib
import itertools
import json
import sys
import time

import pytest

from rig import holds_for, wait_for
from shared import BATCH_HANDLER

DAY_MS = 24 * 3600 * 1000


def configure(rig, ordered=False, job=None, **debounce):
    work = rig.job(debounce={"key": "${payload.name}", **debounce}, lease="1s", **(job or {}))
    queues = {rig.queue: {"ordered": ordered}}
    return rig.config(jobs={"work": work}, queues=queues, locks={"lease": "1s"})


def ran(rig):
    """In the order of starting."""
    return [(run.name, run.payload["n"]) for run in rig.handler.started()]


def wait_ended(daemons, count, timeout=30):
    outcomes = list(itertools.product(daemons, ("done", "superseded", "duplicate")))
    wait_for("all to end", lambda: sum(it.settled(to) for it, to in outcomes) >= count, timeout)


def wait_sequencer(*daemons):
    def sequencer():
        return next((it for it in daemons if it.logs("this replica is the sequencer")), None)

    return wait_for("a sequencer", sequencer)


def days_left(rig, key):
    return (rig.redis.zscore(f"{{{rig.namespace}}}:expiries", key) - time.time() * 1000) / DAY_MS


@pytest.mark.parametrize("ordered", [False, True])
def test_under_a_backlog_on_two_replicas_only_the_last_job_of_each_key_runs(
    rig, ordered, redis_kind
):
    rig.private_redis()
    config = configure(rig, ordered, {"write": "${payload.name}"}, quiet="5s")
    daemons = [rig.start(config) for _ in range(2)]
    jobs = [(f"doc{key:02}", n) for key in range(50) for n in range(20)]
    rig.amqp.publish_all(rig.queue, [{"name": name, "n": n} for name, n in jobs])

    wait_ended(daemons, len(jobs), 90)

    assert sorted(ran(rig)) == [(f"doc{key:02}", 19) for key in range(50)]


@pytest.mark.parametrize("remember", ["0s", None])
def test_a_job_that_equals_a_superseded_one_is_still_the_last(rig, remember, redis_kind):
    rig.private_redis()
    job = {"id": "${payload.n}", "remember": remember}
    daemon = rig.start(configure(rig, job=job, quiet="2s"))
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in (1, 2, 1)])

    wait_ended([daemon], 3)

    assert ran(rig) == [("doc", 1)]


def test_it_is_also_the_last_if_its_first_delivery_was_never_counted(rig):
    config = configure(rig, job={"id": "${payload.n}"}, quiet="1h")
    daemon = rig.start(config)
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in (1, 2)])
    daemon.wait_settled("deferred", 2)
    daemon.stop()
    rig.publish({"name": "doc", "n": 1})
    with rig.amqp.channel() as channel:
        wait_for("its first delivery", lambda: channel.basic_get(rig.queue)[0])

    daemon = rig.start(config)
    daemon.wait_settled("deferred")
    rig.cli("delayed", "run", rig.queue)

    wait_ended([daemon], 3)
    assert ran(rig)[-1] == ("doc", 1)


def test_a_message_that_is_sent_again_does_not_supersede_a_later_one(rig):
    daemon = rig.start(configure(rig, quiet="2s"))
    for n in (1, 2, 1):
        rig.publish({"name": "doc", "n": n}, message_id=f"m{n}")
    wait_ended([daemon], 3)
    assert ran(rig) == [("doc", 2)]

    # Nor does one that has run, or one from an earlier burst.
    for n in (3, 2, 1):
        rig.publish({"name": "doc", "n": n}, message_id=f"m{n}")
    wait_ended([daemon], 6)
    assert (ran(rig), daemon.settled("duplicate")) == ([("doc", 2), ("doc", 3)], 1)


def test_a_job_waits_for_quiet_and_a_later_one_starts_a_new_burst(rig):
    rig.start(configure(rig, quiet="500ms"))
    for n in (1, 2):
        sent = time.time()
        rig.publish({"name": "doc", "n": n})
        assert rig.handler.wait_started(n)[-1].started >= sent + 0.5


def test_a_stream_that_never_rests_still_runs_its_latest_job(rig):
    rig.start(configure(rig, quiet="1s", at_most="1s"))
    numbers = itertools.count()

    def send_and_count():
        rig.publish({"name": "doc", "n": next(numbers)})
        return len(rig.handler.started()) >= 2

    wait_for("two runs", send_and_count)
    rig.publish({"name": "doc", "n": -1})
    wait_for("the last", lambda: ("doc", -1) in ran(rig))


def test_a_retry_or_a_replay_does_not_run_after_a_later_job(rig):
    daemon = rig.start(configure(rig, quiet="100ms"))
    rig.publish({"name": "retried", "n": 1, "fail": 1, "after": "10s"})
    rig.publish({"name": "replayed", "n": 1, "reply": {"outcome": "reject"}})
    daemon.wait_settled("retried")
    daemon.wait_settled("dead")
    rig.amqp.publish_all(rig.queue, [{"name": name, "n": 2} for name in ("retried", "replayed")])
    daemon.wait_settled("done", 2)

    # A key is kept for as long as one of its jobs may still come.
    bursts = rig.redis.keys(f"{{{rig.namespace}}}:burst:*")
    wait_for("the ends", lambda: [rig.redis.hget(it, "unended") for it in bursts] == ["1", "1"])
    assert all(days_left(rig, key) > 30 for key in bursts)
    rig.cli("delayed", "run", rig.queue)
    rig.cli("dead", "replay", rig.queue)

    daemon.wait_settled("superseded", 2)
    assert [n for _, n in ran(rig)] == [1, 1, 2, 2]
    wait_for("the keys to expire in an hour", lambda: all(days_left(rig, k) < 0.05 for k in bursts))


@pytest.mark.parametrize("is_batched", [False, True], ids=["single", "batch"])
def test_a_job_that_waits_for_its_keys_does_not_run_after_a_later_one(rig, is_batched):
    config = configure(rig, job={"write": "${payload.key}", "type": "edit"}, quiet="100ms")
    config["jobs"]["hold"] = rig.job(write="busy", type="hold")
    calls = rig.folder / "calls"
    if is_batched:
        command = [sys.executable, "-IS", str(BATCH_HANDLER), calls]
        handler = {"kind": "process", "command": list(map(str, command))}
        config["jobs"]["work"] |= {"batch": {"size": 4}, "handler": handler}
    daemon = rig.start(config)
    rig.publish({"gate": "busy"}, type="hold")
    rig.handler.wait_started()
    rig.publish({"name": "doc", "n": 1, "key": "busy", "add": 1}, type="edit", message_id="old")
    wait_for("it to wait", lambda: "old" in rig.cli("lock", "list").stdout)
    rig.publish({"name": "doc", "n": 2, "key": "free", "add": 1}, type="edit")
    daemon.wait_settled("done", job_name="work")

    rig.handler.open("busy")

    wait_ended([daemon], 3)
    assert (rig.state("busy"), rig.state("free"), daemon.settled("superseded")) == (None, 1, 1)


def test_two_jobs_of_a_key_never_run_at_once(rig):
    daemon = rig.start(configure(rig, job={"remember": "0s"}, quiet="100ms"))
    rig.publish({"name": "doc", "n": 1, "gate": "slow"})
    rig.handler.wait_started()
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": 2}, {"name": "other", "n": 2}])
    rig.handler.wait_finished(name="other")
    holds_for("the later job waits", lambda: ("doc", 2) not in ran(rig), 0.5)

    rig.handler.open("slow")

    wait_ended([daemon], 3)
    assert ran(rig)[-1] == ("doc", 2)


@pytest.mark.parametrize("has_ids", [False, True], ids=["no-ids", "ids"])
def test_the_order_holds_while_sequencers_are_killed_and_drained(rig, has_ids):
    job = {"write": "${payload.name}", "id": "${payload.name} ${payload.n}" if has_ids else None}
    config = configure(rig, job=job, quiet="200ms", at_most="400ms")
    daemons, keys = [rig.start(config) for _ in range(2)], [f"doc{key}" for key in range(5)]
    for round, end in enumerate(("kill", "stop", "kill")):
        sequencer = wait_sequencer(*daemons)
        counted = sequencer.settled("deferred")
        versions = range(100 * round, 100 * (round + 1))
        jobs = [{"name": k, "n": n, "reply": {"state": {k: n}}} for n in versions for k in keys]
        # Equal messages cannot be told apart when they are redelivered, and need not be.
        jobs[::10] = [{"name": "equal", "n": 0}] * 50
        rig.amqp.publish_all(rig.queue, jobs)
        wait_for("a count", lambda it=sequencer, n=counted: it.settled("deferred") > n, every=0.005)
        getattr(sequencer, end)()
        daemons[daemons.index(sequencer)] = rig.start(config)

    def is_idle():
        queues = (rig.queue, f"{rig.queue}.ordered")
        waiting = sum(rig.amqp.depth(queue) for queue in queues) + rig.amqp.delayed(rig.queue)
        return waiting + sum(daemon.metric("held_bytes") for daemon in daemons) == 0

    wait_for("the last jobs", lambda: all(rig.state(key) == 299 for key in keys), 60)
    wait_for("all to end", is_idle)
    for key in keys:
        versions = [n for name, n in ran(rig) if name == key]
        assert (versions, rig.state(key)) == (sorted(versions), 299)
    assert ("equal", 0) in ran(rig)
    assert rig.amqp.depth(rig.dead_queue) == 0


def test_the_last_job_runs_last_if_redis_has_lost_the_burst(rig):
    daemon = rig.start(configure(rig, quiet="1h"))
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in range(20)])
    daemon.wait_settled("deferred", 20)
    assert rig.redis.delete(*rig.redis.keys(f"{{{rig.namespace}}}:burst:*")) == 1

    rig.cli("delayed", "run", rig.queue)

    wait_ended([daemon], 20)
    assert ran(rig) == sorted(ran(rig))
    assert ran(rig)[-1] == ("doc", 19)


def digest(*parts):
    joined = b"".join(len(part).to_bytes(8) + part for part in map(str.encode, parts))
    return base64.urlsafe_b64encode(hashlib.sha256(joined).digest()[:16]).decode().rstrip("=")


def test_a_job_that_is_counted_and_cannot_be_copied_does_not_come_after_later_ones(rig):
    """A key of the wrong type holds the count, while the first delivery is marked as taken."""
    prefix, job = f"{{{rig.namespace}}}:", {"write": "${payload.name}", "remember": "0s"}
    daemon = rig.start(configure(rig, job=job, quiet="2s"))
    burst = f"{prefix}burst:{digest(rig.queue, 'work', 'doc')}"
    rig.redis.set(burst, "in the way")
    rig.publish({"name": "doc", "n": 0})
    [receipt] = wait_for("its receipt", lambda: rig.redis.zrange(f"{prefix}receipts", 0, -1))
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in (1, 2)])
    holder = receipt.split()[3]
    tomorrow = int(time.time() * 1000) + DAY_MS
    rig.redis.zadd(f"{prefix}taken", {holder: tomorrow, holder.split(".")[0]: tomorrow})
    rig.redis.hset(f"{prefix}meta", "taken_until", tomorrow)

    rig.redis.delete(burst)

    daemon.wait_settled("done")
    assert ran(rig) == [("doc", 2)]


def test_no_job_is_counted_after_an_earlier_one_that_was_handed_back_uncounted(rig):
    """It would keep its number when it comes again, and the earlier one would get a higher one."""
    broker, prefix = rig.proxy(rig.amqp.url), f"{{{rig.namespace}}}:"
    daemon = rig.start(configure(rig, quiet="1h") | {"amqp": {"url": broker.url}})
    rig.publish({"name": "doc", "n": 0}, message_id="m0")
    daemon.wait_settled("deferred")
    [counted] = rig.redis.keys(f"{prefix}counted:*")
    # A key of the wrong type holds the count of that message when it is sent again.
    rig.redis.pipeline().delete(counted).rpush(counted, "in the way").execute()

    def held():
        return {text for text, _ in rig.redis.zscan_iter(f"{prefix}receipts", match="* held")}

    # The first delivery keeps its receipt until its ack is safe.
    earlier = held()
    for n in (0, 1):
        rig.publish({"name": "doc", "n": n}, message_id=f"m{n}")
    wait_for("the receipts of both messages", lambda: len(held() - earlier) == 2)
    wait_for("the count to fail", lambda: daemon.logs("the job is held"))

    broker.refuse()

    daemon.wait_settled("requeued", 2)
    assert rig.redis.keys(f"{prefix}counted:*") == [counted]


def test_the_last_job_runs_though_format_1_has_handed_it_back_first(rig):
    rig.cli("state", "set", "other", "1", config=configure(rig, quiet="300ms"))
    rig.redis.hset(f"{{{rig.namespace}}}:meta", "migrated_at", 1)
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in (1, 2)])
    with rig.amqp.channel() as first:
        first.basic_get(rig.queue)
        with rig.amqp.channel() as second:
            second.basic_get(rig.queue)
        wait_for("the last job to be back", lambda: rig.amqp.depth(rig.queue) == 1)
    wait_for("both to be back", lambda: rig.amqp.depth(rig.queue) == 2)

    daemon = rig.start(configure(rig, quiet="300ms"))

    wait_ended([daemon], 2)
    assert ("doc", 2) in ran(rig)


def test_jobs_that_format_1_has_counted_end_rightly(rig):
    daemon, now = rig.start(configure(rig, quiet="1h")), int(time.time() * 1000)

    def send(name, n, due, fate=None, **headers):
        payload, id = {"name": name, "n": n}, f"{name}-{n}"
        if fate:
            noted = digest(rig.queue, "work", id, json.dumps(payload))
            rig.redis.set(f"{{{rig.namespace}}}:debounced:{noted}", fate)
        headers = {"debounced": True, "due": due, **headers}
        count = sum(daemon.settled(outcome) for outcome in ("done", "superseded"))
        rig.publish(
            payload, message_id=id, headers={f"leasehold-{k}": v for k, v in headers.items()}
        )
        wait_ended([daemon], count + 1)

    send("noted", 1, now - 2000, "superseded")
    send("noted", 2, now - 1000, now - 1000)
    # Their notes have expired, and a time of being due does not tell which was sent last.
    send("late", 3, now - 1000)
    send("late", 2, now - 2000)
    send("late", 1, now, attempts=1)
    # A job that comes after the upgrade is in the burst of one that was not yet due.
    rig.publish({"name": "open", "n": 2})
    daemon.wait_settled("deferred")
    send("open", 1, now + 60_000, now + 60_000)

    assert ran(rig) == [("noted", 2), ("late", 3), ("late", 2), ("late", 1)]


def test_other_jobs_of_the_queue_start_in_order_and_are_held_up_by_no_failure(rig):
    config = configure(rig, job={"type": "edit"}, quiet="1s")
    config["jobs"]["other"] = rig.job(write="key")
    daemon = rig.start(config)
    rig.publish({"reply": {"outcome": "reject"}})
    rig.publish({"fail": 1, "after": "10s"})
    rig.amqp.publish_all(rig.queue, [{"name": n} for n in range(50)])

    daemon.wait_settled("done", 50)

    assert [run.name for run in rig.handler.started()] == [None, None, *range(50)]


def test_jobs_wait_through_an_outage_of_redis(rig):
    redis = rig.private_redis()
    daemon = rig.start(configure(rig, quiet="3s"))
    wait_sequencer(daemon)
    redis.kill()
    daemon.wait_unready()
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in range(20)])
    redis.start()
    daemon.wait_settled("done")
    assert ran(rig) == [("doc", 19)]


@pytest.mark.parametrize("ordered", [False, True])
def test_the_last_job_can_be_run_before_it_is_quiet(rig, ordered):
    daemon = rig.start(configure(rig, ordered, quiet="1h"))
    for n in (1, 2):
        rig.publish({"name": "doc", "n": n})
        daemon.wait_settled("deferred", n)

    rig.cli("delayed", "run", rig.queue)

    daemon.wait_settled("done")
    daemon.wait_settled("superseded")
    assert ran(rig) == [("doc", 2)]
