"""Jobs of an ordered queue run and commit in the order of the queue, key by key."""

import json
import random
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from rig import published, wait_for, wait_for_count
from rig.waiting import holds_for

LEDGER = Path(__file__).with_name("order_handler.py")
KEYS = {"id": "${payload.name}", "write": ["${payload.write[*]}"], "read": ["${payload.read[*]}"]}
RETRY = {"attempts": 100, "delay": "100ms", "max_delay": "200ms"}


def ordered(rig, queue=None, sections=None, **settings):
    return rig.config(
        queues={rig.queue: {"ordered": True, **(queue or {})}},
        jobs={"work": rig.job(**{**KEYS, "retry": RETRY, **settings})},
        **{"locks": {"lease": "2s"}, **(sections or {})},
    )


def with_ledger(rig, queue=None, **settings):
    """Its handler counts each key's commits, and the jobs that find a count they do not expect."""
    command = [sys.executable, "-I", "-S", str(LEDGER), str(rig.folder / "mended")]
    handler = {"kind": "process", "command": command, "processes": 1, "in_flight": 64}
    return ordered(rig, queue, handler=handler, **settings)


def job(name, write="", read="", **script):
    return {"name": name, "write": list(write), "read": list(read), **script}


def entries(key_lists, counts, **script):
    for keys in key_lists:
        expects = {key: counts[key] for key in keys}
        yield job("-".join(f"{k}.{n}" for k, n in expects.items()), keys, expects=expects, **script)
        for key in keys:
            counts[key] += 1


def ledgers(rig, keys):
    values = rig.redis.mget(f"{{{rig.namespace}}}:state:{key}" for key in keys)
    return {key: json.loads(value) for key, value in zip(keys, values, strict=True) if value}


def wait_ledger(rig, counts):
    def difference():
        committed = {key: each["count"] for key, each in ledgers(rig, counts).items()}
        return sum(abs(count - committed.get(key, 0)) for key, count in counts.items())

    wait_for_count("missing or surplus commits", difference, 0, 120, every=0.2)
    assert [key for key, each in ledgers(rig, counts).items() if each["misplaced"]] == []


def started(rig):
    return [run.name for run in rig.handler.started()]


def order(rig):
    return rig.cli_json("status", "--json")[0]["queues"][0]["order"]


def wait_order(rig, **counts):
    wait_for(f"the order to have {counts}", lambda: counts.items() <= order(rig).items(), every=0.1)


def sequencer(daemons):
    def find():
        live = (daemon for daemon in daemons if daemon.is_running())
        return next((daemon for daemon in live if daemon.metric("order_sequencer")), None)

    return wait_for("a sequencer", find)


def order_keys(rig):
    return {key.rpartition(":")[2] for key in rig.redis.scan_iter(f"{{{rig.namespace}}}:order:*")}


def test_a_job_waits_for_those_that_conflict_with_it_and_for_no_other(rig):
    for _ in range(2):
        rig.start(ordered(rig))
    jobs = [
        job("first", "a", gate="first"),
        job("both", "ab"),
        job("behind both", "b"),
        job("reader 1", read="b", gate="readers"),
        job("reader 2", read="b", gate="readers"),
        job("writer", "b"),
        job("other", "c"),
        job("no keys"),
    ]
    rig.amqp.publish_all(rig.queue, jobs)
    rig.handler.wait_started(3)
    wait_order(rig, running=1, waiting=5)
    assert sorted(started(rig)) == ["first", "no keys", "other"]
    chain = rig.cli_json("order", "list", rig.queue, "b", "--json")
    assert [(head["id"], head["state"]) for head in chain] == [
        ("both", "waiting"),
        ("first", "running"),
    ]

    rig.handler.open("first")
    rig.handler.wait_started(7)
    assert started(rig)[3:5] == ["both", "behind both"]
    holds_for("the writer waits for the readers", lambda: "writer" not in started(rig), 0.3)
    rig.handler.open("readers")
    rig.handler.wait_finished(8)
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


def test_a_retry_holds_back_later_jobs_at_no_attempt_and_a_delayed_job_does_not(rig):
    rig.start(ordered(rig, retry=RETRY | {"attempts": 3}))
    rig.cli("enqueue", "work", json.dumps(job("delayed", "a")), "--delay", "1h")
    rig.amqp.publish_all(rig.queue, [job("flaky", "a", fail=2), job("next", "a")])
    rig.handler.wait_finished(name="next")
    runs = [(run.name, run.attempt) for run in rig.handler.started()]
    assert runs == [("flaky", 1), ("flaky", 2), ("flaky", 3), ("next", 1)]


def test_more_readers_than_one_step_serves_all_get_their_turn(rig):
    daemon = rig.start(ordered(rig))
    readers = [job(f"reader {number}", read="a") for number in range(700)]
    rig.amqp.publish_all(rig.queue, [job("first", "a", gate="go"), *readers, job("last", "a")])
    wait_order(rig, waiting=701)
    rig.handler.open("go")
    daemon.wait_settled("done", 702)
    assert started(rig)[-1] == "last"


def halt(rig, queue=None):
    daemon = rig.start(ordered(rig, queue))
    jobs = [job("root", "a", reply={"outcome": "reject"}), job("next", "ab"), job("last", "b")]
    rig.amqp.publish_all(rig.queue, jobs)
    daemon.wait_settled("dead")
    return daemon


@pytest.mark.parametrize("remedy", ["purge", "cancel", "skip"])
def test_a_dead_letter_halts_its_keys_until_it_is_given_up(rig, remedy):
    daemon = halt(rig)
    rig.publish({"name": "its keys cannot be computed"})
    rig.publish(job("other", "c"))
    rig.handler.wait_finished(name="other")
    daemon.wait_metric("order_jobs", 1, state="halted")
    daemon.wait_metric("order_jobs", 2, state="parked")
    assert started(rig) == ["root", "other"]
    for view in [("status",), ("lock", "list"), ("order", "list", rig.queue)]:
        rows = [line.split() for line in rig.cli(*view).stdout.splitlines()]
        assert [rig.queue, "a", "halted", "work", "root", "1"] in [r[:5] + r[6:] for r in rows]

    commands = {
        "purge": ("dead", "purge", rig.queue, "--yes"),
        "cancel": ("cancel", "work", "root"),
        "skip": ("order", "skip", rig.queue, "a"),
    }
    rig.cli(*commands[remedy])
    rig.handler.wait_finished(name="last")
    assert started(rig)[2:] == ["next", "last"]
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


def test_skipping_a_job_that_waits_for_another_key_frees_only_this_one(rig):
    halt(rig)
    wait_order(rig, parked=2)
    assert "next" in rig.cli("order", "skip", rig.queue, "b").stderr
    rig.handler.wait_finished(name="last")
    wait_order(rig, halted=1, waiting=1, running=0)
    assert "has a place" in rig.cli("order", "skip", rig.queue, "b", expect=1).stderr


def test_with_continue_a_dead_letter_gives_up_its_place_and_a_replay_takes_a_new_one(rig):
    daemon = halt(rig, {"after_dead": "continue"})
    rig.handler.wait_finished(name="last")
    rig.publish(job("running", "a", gate="go"))
    rig.handler.wait_started(name="running")
    rig.cli("dead", "replay", rig.queue)
    wait_order(rig, waiting=1)
    rig.handler.open("go")
    daemon.wait_settled("dead", 2)


def test_a_backlog_behind_a_halt_is_parked_and_runs_in_order_after_the_replay(rig):
    config = with_ledger(rig, {"prefetch": 64})
    daemons, counts = [rig.start(config) for _ in range(2)], defaultdict(int)
    for key in "ab":
        rig.amqp.publish_all(rig.queue, entries([[key]], counts, is_broken=True))
        rig.amqp.publish_all(rig.queue, entries([[key]] * 1000, counts))
    rig.amqp.publish_all(rig.queue, entries([["other"]] * 100, counts))
    wait_ledger(rig, {"other": 100})
    wait_order(rig, halted=2, parked=2000)
    wait_for_count("parked jobs", lambda: rig.amqp.depth(f"{rig.queue}.parked"), 2000 - 64)
    sequencer(daemons).kill()

    (rig.folder / "mended").touch()
    rig.cli("dead", "replay", rig.queue, "--id", "b.0")
    wait_ledger(rig, {"b": 1001})
    assert rig.state("a") is None
    rig.cli("dead", "replay", rig.queue)
    wait_ledger(rig, counts)


def test_other_keys_pass_a_backlog_behind_a_running_job(rig):
    daemon = rig.start(ordered(rig, {"prefetch": 32}))
    backlog = [job(number, "a", gate="go") for number in range(400)]
    rig.amqp.publish_all(rig.queue, [*backlog, job("cold 1", "b"), job("cold 2", "b")])
    rig.handler.wait_finished(name="cold 2")
    rig.handler.open("go")
    daemon.wait_settled("done", 402)
    assert [name for name in started(rig) if isinstance(name, int)] == list(range(400))


def test_places_whose_messages_the_broker_has_lost_are_given_up(rig):
    daemon = halt(rig)
    wait_order(rig, parked=2)
    daemon.stop()
    rig.amqp.delete(f"{rig.queue}.parked")
    rig.cli("dead", "purge", rig.queue, "--yes")
    daemon = rig.start()
    rig.publish(job("new", "b"))
    rig.handler.wait_finished(name="new")
    assert len(daemon.logs("no longer has this job's message")) == 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "commit", "total"), [("quorum", "each", 20_000), ("classic", "grouped", 4_000)]
)
def test_jobs_commit_in_order_while_replicas_are_drained_and_killed(rig, kind, commit, total):
    rng, counts = random.Random(1), defaultdict(int)
    keys = [f"k{number}" for number in range(200)]
    key_lists = (rng.sample(keys, rng.choice([1] * 9 + [2])) for _ in range(total))
    jobs = [each | {"fails": rng.random() < 0.1} for each in entries(key_lists, counts)]
    rig.amqp.declare(rig.queue, kind, **({"delivery_limit": 50} if kind == "quorum" else {}))
    rig.amqp.publish_all(rig.queue, jobs)
    config = with_ledger(rig, {"kind": kind}, commit=commit)
    daemons = [rig.start(config) for _ in range(3)]

    def committed():
        return sum(ledger["count"] for ledger in ledgers(rig, keys).values())

    for step in range(6):
        goal = total * (step + 1) // 8
        wait_for_count("commits", committed, goal, 120, every=0.2, or_more=True)
        victim = sequencer(daemons) if step < 4 else daemons[0]
        if step % 2:
            victim.kill()
        else:
            assert victim.stop() == 0
        daemons.remove(victim)
        daemons.append(rig.start(config))
    wait_ledger(rig, counts)
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


def test_the_successor_of_a_frozen_sequencer_waits_until_the_broker_drops_it(rig):
    config = with_ledger(rig, {"prefetch": 16})
    config["amqp"]["url"] += "?heartbeat=3"
    daemons, counts = [rig.start(config) for _ in range(2)], defaultdict(int)
    frozen = sequencer(daemons)
    frozen.signal(signal.SIGSTOP)
    rig.amqp.publish_all(rig.queue, entries([["a"]] * 100, counts))
    wait_order(rig, other_consumers=1)
    wait_ledger(rig, counts)
    frozen.signal(signal.SIGCONT)
    rig.amqp.publish_all(rig.queue, entries([["a"]] * 100, counts))
    wait_ledger(rig, counts)
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


def test_order_starts_once_the_last_unordered_replica_has_gone(rig):
    old = rig.start(ordered(rig, {"ordered": False}))
    new = rig.start(ordered(rig))
    wait_order(rig, other_consumers=1)
    rig.publish(job("meanwhile", "a"))
    old.wait_settled("done")
    old.stop()
    rig.amqp.publish_all(rig.queue, [job("flaky", "a", fail=1), job("next", "a")])
    new.wait_settled("done", 2)
    assert started(rig)[1:] == ["flaky", "flaky", "next"]


def test_turning_order_off_strands_nothing(rig):
    old = halt(rig)
    rig.amqp.publish_all(rig.queue, [job("retry", "c", fail=1, after="2s"), job("behind", "c")])
    old.wait_settled("retried")
    wait_order(rig, parked=2)
    new = rig.start(ordered(rig, {"ordered": False}))
    old.stop()
    wait_for("all to be done", lambda: succeeded(rig) == {"next", "last", "retry", "behind"})
    wait_for("no trace to be left", lambda: not order_keys(rig))
    rig.cli("dead", "replay", rig.queue)
    new.wait_settled("dead")


def succeeded(rig):
    runs = rig.handler.finished()
    return {run.name for run in runs if run.attempt > run.payload.get("fail", 0)} - {"root"}


@pytest.mark.parametrize("keeps", ["nothing", "a snapshot"])
def test_after_redis_loses_writes_all_jobs_run_and_known_halts_stand(rig, keeps):
    server = rig.private_redis('save ""\nappendonly no')
    daemon = halt(rig)
    rig.amqp.publish_all(rig.queue, [job("undone", "c", gate="go"), job("after", "c")])
    wait_order(rig, halted=1, running=1, waiting=3)
    if keeps == "a snapshot":
        rig.redis.save()
    rig.handler.open("go")
    daemon.wait_settled("done", 2)
    server.kill()
    server.start()

    rig.publish(job("new", "c"))
    rig.handler.wait_finished(name="new")
    daemon.wait_log("Redis may have lost writes")
    if keeps == "a snapshot":
        # Only the halt is known, so "last" waits only if the broker gives it back after "next".
        wait_for("a job to be parked again", lambda: order(rig)["parked"])
        wait_order(rig, halted=1, running=0)
        holds_for("the halt to hold its next job back", lambda: "next" not in started(rig), 0.5)
        rig.cli("dead", "purge", rig.queue, "--yes")
    rig.handler.wait_finished(name="last")
    rig.handler.wait_finished(name="next")


def hold_back_behind_a_retry(rig, daemon):
    """The first job on a key waits for its retry, and two more wait for that."""
    jobs = [job("flaky", "a", fail=1, after="1h"), job("second", "a"), job("third", "a")]
    rig.amqp.publish_all(rig.queue, jobs)
    daemon.wait_settled("retried")
    wait_order(rig, running=1, waiting=2)


def wait_for_a_job_on_another_key(rig):
    rig.publish(job("other", "b"))
    rig.handler.wait_finished(name="other")


@pytest.mark.parametrize("fleet", ["runs", "has drained"])
def test_order_holds_through_a_restart_of_a_redis_that_saves_when_it_stops(rig, fleet, redis_kind):
    server = rig.private_redis("save 3600 1")
    daemon = rig.start(ordered(rig))
    hold_back_behind_a_retry(rig, daemon)

    if fleet == "has drained":
        daemon.stop()
    server.restart()
    if fleet == "has drained":
        daemon = rig.start()
    wait_for_a_job_on_another_key(rig)
    rig.cli("delayed", "run", rig.queue)

    rig.handler.wait_finished(name="third")
    assert started(rig) == ["flaky", "other", "flaky", "second", "third"]
    assert not daemon.logs("Redis may have lost writes")


def test_jobs_with_state_stop_if_redis_has_lost_nothing_but_places(rig):
    server = rig.private_redis()
    daemon = rig.start(ordered(rig))
    rig.publish(job("deposit", "b", add=1))
    daemon.wait_settled("done")
    rig.redis.save()
    hold_back_behind_a_retry(rig, daemon)

    server.restart()

    daemon.wait_metric("state_lost", 1)
    assert started(rig) == ["deposit", "flaky"]


def test_a_job_that_ends_during_a_loss_frees_its_place_in_the_data_that_is_restored(rig):
    server = rig.private_redis("save 3600 1")
    broker = rig.proxy(rig.amqp.url)
    sections = {"amqp": {"url": broker.url}}
    daemon = rig.start(ordered(rig, {"after_dead": "continue"}, sections))
    rig.cli("state", "set", "other", "1")
    doomed = job("doomed", "a", gate="go", reply={"outcome": "reject"})
    rig.amqp.publish_all(rig.queue, [doomed, job("second", "a"), job("third", "a")])
    rig.handler.wait_started()
    wait_order(rig, running=1, waiting=2)
    broker.silence()
    rig.handler.open("go")
    receipts = f"{{{rig.namespace}}}:receipts"
    wait_for("its letter to begin", lambda: list(rig.redis.zscan_iter(receipts, "* copy copied")))

    with server.emptied():
        daemon.wait_metric("state_lost", 1)
        broker.restore()
        daemon.wait_log("the job went to the dead letters")
        holds_for("it waits to free its place", lambda: not daemon.settled("dead"), 0.5)

    rig.handler.wait_finished(name="third")
    assert started(rig) == ["doomed", "second", "third"]
    assert not daemon.logs("Redis may have lost writes")


def test_a_replica_that_has_not_seen_the_last_commit_cannot_vouch_for_the_places(rig):
    server = rig.private_redis()
    link = rig.proxy(server.url)
    first = rig.start(ordered(rig))
    hold_back_behind_a_retry(rig, first)
    other = ordered(rig, sections={"redis": {"url": link.url}})
    other["jobs"]["work"]["queue"] = other_queue = rig.new_queue("other")
    rig.start(other | {"queues": {other_queue: {}}})
    rig.redis.save()
    link.refuse()
    rig.cli("delayed", "run", rig.queue, config=ordered(rig))
    rig.handler.wait_finished(name="third")
    first.kill()

    server.restart()
    link.restore()
    rig.start(ordered(rig))
    rig.publish(job("new", "a"))

    rig.handler.wait_finished(name="new")


@pytest.mark.parametrize("ending", ["drain", "crash"])
def test_no_key_waits_for_a_place_that_an_old_snapshot_has_brought_back(rig, ending):
    server = rig.private_redis()
    daemon = rig.start(ordered(rig))
    hold_back_behind_a_retry(rig, daemon)
    if ending == "drain":
        daemon.stop()
    rig.redis.save()
    if ending == "drain":
        daemon = rig.start()
    rig.cli("delayed", "run", rig.queue)
    rig.handler.wait_finished(name="third")
    daemon.stop() if ending == "drain" else daemon.kill()

    server.restart()
    rig.start()
    rig.publish(job("new", "a"))

    rig.handler.wait_finished(name="new")


def test_the_example_takes_each_order_through_its_life(rig):
    config = published.example(rig, "order") | {"queues": {rig.queue: {"ordered": True}}}
    daemons = [rig.start(config) for _ in range(2)]
    life = ["created", "paid", "shipped"]
    rig.amqp.publish_all(rig.queue, [{"order": n, "event": e} for n in range(100) for e in life])
    wait_for_count("done events", lambda: sum(d.settled("done") for d in daemons), 300)
    assert {rig.state(f"order:{number}") for number in range(100)} == {"shipped"}


@pytest.mark.parametrize(
    ("kind", "arguments"), [("classic", {"max_priority": 5}), ("quorum", {"delivery_limit": -1})]
)
def test_doctor_names_a_queue_that_cannot_keep_order(rig, kind, arguments):
    rig.amqp.declare(rig.queue, kind, **arguments)
    report = rig.cli("doctor", "--wait", "1s", config=ordered(rig), expect=None).stdout
    assert "cannot keep order" in report


def test_the_sequencer_warns_once_of_priorities(rig):
    daemon = rig.start(ordered(rig))
    for name, priority in [("a", 0), ("b", 9), ("c", 9)]:
        rig.publish(job(name, "k"), priority=priority)
    daemon.wait_settled("done", 3)
    daemon.wait_log("has a priority", level="WARN")
    assert sum("has a priority" in line["message"] for line in daemon.logs()) == 1


def test_a_cancel_frees_the_keys_of_a_job_that_waits_for_its_retry(rig):
    daemon = rig.start(ordered(rig))
    rig.amqp.publish_all(rig.queue, [job("first", "a", fail=1, after="1h"), job("next", "a")])
    daemon.wait_settled("retried")
    wait_order(rig, waiting=1)
    held = f"{{{rig.namespace}}}:order:*:in:*"
    wait_for("it to be passed on", lambda: sum(map(rig.redis.hlen, rig.redis.keys(held))) == 1)

    cancelled = rig.cli("cancel", "work", "first")

    assert "its keys are free now" in cancelled.stdout + cancelled.stderr
    rig.handler.wait_finished(name="next")
    rig.cli("delayed", "run", rig.queue)
    daemon.wait_settled("cancelled")
    assert started(rig) == ["first", "next"]
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


def test_a_job_expires_while_it_waits_for_its_turn(rig):
    daemon = rig.start(ordered(rig, expires="${payload.until}"))
    rig.amqp.publish_all(rig.queue, [job("first", "a", gate="go"), job("late", "a", until="1s")])
    wait_order(rig, waiting=1)
    holds_for("it waits", lambda: not rig.handler.started("late"), 1.1)

    rig.handler.open("go")

    daemon.wait_settled("dead")
    assert started(rig) == ["first"]


def test_a_job_that_halted_its_keys_is_found_and_cancelled_under_its_new_name(rig):
    daemon = halt(rig)
    wait_order(rig, halted=1, parked=2)
    daemon.stop()
    renamed = {"work": None, "new": rig.job(**KEYS, formerly="work")}
    rig.start(rig.config(queues={rig.queue: {"ordered": True}}, jobs=renamed))

    for name, state in [("root", "dead"), ("next", "waiting")]:
        [seen] = rig.cli_json("job", "new", name, "--json")
        assert [each["state"] for each in seen["found"]] == [state]
    rig.cli("cancel", "new", "root")

    rig.handler.wait_finished(name="last")
    rig.cli("dead", "replay", rig.queue, expect=None)
    assert len(rig.cli_json("dead", "list", rig.queue, "--job", "new", "--json")) == 1


def test_a_job_whose_keys_a_deploy_has_removed_frees_its_place(rig):
    config = ordered(rig, id=None)
    old = rig.start(config)
    rig.cli("pause", rig.queue)
    old.wait_metric("queue_paused", 1)
    rig.amqp.publish_all(rig.queue, [job(number, "a") for number in range(5)])
    wait_order(rig, running=1, waiting=4)
    assert old.stop() == 0

    new = rig.start(ordered(rig, id=None, write=None, read=None))
    rig.cli("resume", rig.queue)

    new.wait_settled("done", 5)
    wait_for("no place to be left", lambda: order_keys(rig) == {"meta"})


@pytest.mark.xdist_group("managed")
def test_an_alarm_that_stops_the_queue_shows_and_keeps_the_order(rig, set_alarm):
    daemon = rig.start(ordered(rig))
    rig.amqp.publish_all(rig.queue, [job(0, "a", gate="go"), job(1, "a"), job(2, "a")])
    wait_order(rig, running=1, waiting=2)
    rig.handler.wait_started()
    # The job after a quick one would run with no copy.
    holds_for("the later jobs wait", lambda: started(rig) == [0], 0.1)

    set_alarm(True)
    rig.handler.open("go")

    daemon.wait_unready()
    assert "stands still: RabbitMQ is short of memory" in daemon.get("/readyz")[1]
    daemon.wait_metric("jobs_unsettled", 1)
    daemon.wait_metric("order_jobs", 1, state="blocked")
    [head] = rig.cli_json("order", "list", rig.queue, "--json")
    assert (head["id"], head["state"]) == ("1", "blocked")

    set_alarm(False)
    daemon.wait_settled("done", 3)
    daemon.wait_ready()
    daemon.wait_metric("jobs_unsettled", 0)
    assert started(rig) == [0, 1, 2]


def test_a_sequencer_that_has_stopped_reading_keeps_its_connection(rig):
    """Each new connection would use up a delivery of all that the last one held."""
    rig.amqp.declare(f"{rig.queue}.ordered", "classic", max_length=0, overflow="reject-publish")
    sections = {"amqp": {"url": f"{rig.amqp.url}?heartbeat=1"}}
    daemon = rig.start(
        ordered(rig, sections=sections | {"bounds": {"body": "1MiB", "held": "2MiB"}})
    )
    rig.cli("pause", rig.queue)
    daemon.wait_metric("queue_prefetch", 0)

    rig.amqp.publish_all(rig.queue, [job(n, [n], padding="x" * 200_000) for n in range(30)])

    wait_for("a copy to be refused", lambda: daemon.metric("jobs_unsettled"))
    holds_for("its term lasts", lambda: len(daemon.logs("this replica is the sequencer")) == 1, 5)
    assert not daemon.logs("cannot be its sequencer")


def test_equal_messages_keep_their_places_when_the_sequencer_dies_as_it_forwards_one(rig):
    broker, forwarded = rig.proxy(rig.amqp.url), f"{rig.queue}.ordered"
    dying = rig.start(ordered(rig, sections={"amqp": {"url": broker.url}}, id=None))
    config = ordered(rig, id=None)
    rig.cli("pause", rig.queue)
    dying.wait_metric("queue_paused", 1)
    equal = job("equal", "a")
    rig.amqp.publish_all(rig.queue, [job("in the way", "a"), equal, job("between", "a"), equal])
    rig.amqp.take(forwarded)
    wait_order(rig, running=1, waiting=3)
    unsent = f"{{{rig.namespace}}}:order:{len(rig.queue)}:{rig.queue}:in:queue"
    wait_for("the first job's copy to be confirmed", lambda: rig.redis.hlen(unsent) == 3)
    # The broker gets the next copy, and the sequencer never hears of that.
    broker.silence(requests=False)
    rig.cli("order", "skip", rig.queue, "a")
    wait_for("the copy", lambda: rig.amqp.depth(forwarded) == 1)
    dying.kill()
    broker.cut()

    daemon = rig.start(config)
    wait_for("the second copy", lambda: rig.amqp.depth(forwarded) == 2)
    rig.cli("resume", rig.queue)

    daemon.wait_metric("jobs_total", 4)
    assert started(rig) == ["equal", "between", "equal"]
    assert (daemon.settled("duplicate"), rig.amqp.depth(rig.dead_queue)) == (1, 0)


def test_a_place_forgets_its_lineage_once_its_message_may_have_taken_another_place(rig):
    dying = rig.start(ordered(rig, id=None))
    rig.cli("pause", rig.queue)
    dying.wait_metric("queue_paused", 1)
    equal = job("equal", "a")
    rig.amqp.publish_all(rig.queue, [job("in the way", "a"), equal])
    unsent = f"{{{rig.namespace}}}:order:{len(rig.queue)}:{rig.queue}:in:queue"
    wait_order(rig, running=1, waiting=1)
    wait_for("the first job's copy to be confirmed", lambda: rig.redis.hlen(unsent) == 1)
    [(place, identity)] = rig.redis.hgetall(unsent).items()
    fingerprint, _lineage = identity.split()
    dying.kill()
    # The message comes back behind a new one, which tells the sequencer that redeliveries are over.
    wait_for("the redelivery", lambda: rig.amqp.depth(rig.queue))
    rig.amqp.take(rig.queue, rig.amqp.depth(rig.queue))
    rig.amqp.publish_all(rig.queue, [job("new", "b"), equal])

    rig.start()

    wait_order(rig, waiting=2)
    assert rig.redis.hget(unsent, place) == fingerprint


def test_a_replica_that_loses_the_lease_as_it_asks_for_the_sequencers_lock_leaves_no_consumer(rig):
    broker, redis = rig.proxy(rig.amqp.url), rig.proxy(rig.redis_url)
    servers = {"amqp": {"url": broker.url}, "redis": {"url": redis.url}}
    daemon, lock = rig.start(ordered(rig, sections=servers)), f"{rig.queue}.dead.sequencer"
    sequencer([daemon])
    redis.refuse()
    wait_for("the term to end", lambda: rig.amqp.consumers(lock) == 0)
    broker.slow(0.15)
    redis.restore()
    wait_for("the request for the lock", lambda: rig.amqp.consumers(lock), 60, every=0.005)
    broker.silence(requests=False)
    redis.refuse()
    holds_for("the lease is lost meanwhile", lambda: not daemon.metric("order_sequencer"), 1)

    broker.restore()
    redis.restore()

    rig.publish(job("next", "a"))
    daemon.wait_settled("done")
