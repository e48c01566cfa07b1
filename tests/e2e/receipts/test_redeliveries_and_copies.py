"""A redelivery, a copy or a second letter of a committed job is never applied again, however late.

`remember` is only the window for a producer's duplicates.
"""

import time

import pytest

from rig import Daemon, Proxy, Rig, holds_for, wait_for
from rig.deposits import deposit, deposits_config

SHORT = {"remember": "500ms"}
NOT_REMEMBERED = {"remember": "0s"}
NO_ID = {"id": None}
# A deposit of this is rejected under these bounds, and succeeds without them.
FORTUNE, SMALL_STATE = 10**20, {"state": "16B"}


@pytest.fixture(autouse=True)
def own_redis(rig: Rig, redis_kind: str) -> None:
    rig.private_redis()


def outlast_remember(rig: Rig, job: str = "work", job_id: str = "1") -> None:
    wait_for("the record to expire", lambda: rig.cli("result", job, job_id, expect=None).returncode)


def commit_and_die_before_the_acks(rig: Rig, payloads: list[dict], job: dict, **sections) -> None:
    """Leaves a config with no proxy as the latest."""
    broker = rig.proxy(rig.amqp.url)
    daemon = rig.start(deposits_config(rig, job, amqp={"url": broker.url}, **sections))
    rig.cli("state", "set", "balance", "0")
    earlier_runs = len(rig.handler.started())
    rig.amqp.publish_all(rig.queue, [payload | {"gate": "go"} for payload in payloads])
    rig.handler.wait_started(earlier_runs + 1)
    daemon.wait_metric("jobs_waiting", len(payloads) - 1)
    broker.silence()
    rig.handler.open("go")
    wait_for("the commits", lambda: rig.state("balance") == sum(it["add"] for it in payloads))
    daemon.kill()
    broker.refuse()
    deposits_config(rig, job, **sections)


def die_between_letter_and_ack(rig: Rig, job: dict, payload: dict, jobs: dict) -> None:
    """The hook's queue is full, so the replica cannot ack."""
    hooks = rig.new_queue("hooks")
    rig.amqp.declare(hooks, "classic", max_length=0, overflow="reject-publish")
    jobs = jobs | {"page": rig.job(queue=hooks)}
    failing = deposits_config(rig, job | {"on_dead": "page"}, jobs=jobs, bounds=SMALL_STATE)
    rig.cli("pause", hooks)
    daemon = rig.start(failing)
    rig.publish(payload)
    wait_for("the letter", lambda: rig.amqp.depth(rig.dead_queue))
    daemon.kill()


def redeliver(rig: Rig, payload: dict) -> None:
    """Sends a message whose first delivery reaches no replica."""
    rig.publish(payload)
    with rig.amqp.channel() as channel:
        wait_for("its first delivery", lambda: channel.basic_get(rig.queue)[0])


def receipts(rig: Rig, kind: str = "*") -> list[str]:
    return [it for it, _ in rig.redis.zscan_iter(f"{{{rig.namespace}}}:receipts", f"* {kind}")]


def wait_taken(rig: Rig) -> None:
    taken = f"{{{rig.namespace}}}:taken"
    wait_for("a redelivery to take a delivery's place", lambda: rig.redis.exists(taken))


def assert_no_receipt_stays(rig: Rig, daemon: Daemon) -> None:
    assert daemon.stop() == 0
    assert receipts(rig) == []
    assert not rig.redis.exists(f"{{{rig.namespace}}}:outputs")


@pytest.mark.parametrize(
    "job",
    [
        SHORT,
        NOT_REMEMBERED,
        NO_ID,
        NO_ID | {"commit": "grouped"},
        NO_ID | {"locking": "optimistic"},
    ],
    ids=str,
)
def test_a_job_whose_replica_died_before_its_ack_is_applied_once_and_sends_its_follow_up(
    rig: Rig, job
):
    reply = {"enqueue": [{"job": "mail", "payload": {"name": "mail"}}]}
    jobs = {"mail": rig.job(type="mail")}
    commit_and_die_before_the_acks(rig, [{"n": 1, "add": 5, "reply": reply}], job, jobs=jobs)
    outlast_remember(rig)

    daemon = rig.start()

    daemon.wait_settled("duplicate")
    daemon.wait_settled("done", job_name="mail")
    assert (rig.state("balance"), daemon.settled("dead")) == (5, 0)
    assert_no_receipt_stays(rig, daemon)


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_the_same_holds_on_an_ordered_queue(rig: Rig, job):
    ordered = {rig.queue: {"ordered": True}}
    commit_and_die_before_the_acks(rig, [{"n": 1, "add": 5}], job, queues=ordered)

    daemon = rig.start()
    deposit(rig, [2], amount=100)

    daemon.wait_settled("done")
    wait_for("the redelivery", lambda: daemon.settled("duplicate"))
    assert rig.state("balance") == 105


@pytest.mark.parametrize("job", [SHORT, NOT_REMEMBERED], ids=str)
def test_a_producers_message_with_the_same_id_is_a_new_job_after_remember(rig: Rig, job):
    commit_and_die_before_the_acks(rig, [{"n": 1, "add": 5}], job)
    daemon = rig.start()
    daemon.wait_settled("duplicate")
    outlast_remember(rig)

    rig.publish({"n": 1, "add": 5, "gate": "go"})

    daemon.wait_settled("done")
    assert rig.state("balance") == 10


@pytest.mark.parametrize("ending", ["drain", "kill"])
@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_equal_messages_that_come_back_unstarted_are_each_applied(rig: Rig, job, ending):
    daemon = rig.start(deposits_config(rig, job, shutdown={"drain": "0s"}))
    rig.amqp.publish_all(rig.queue, [{"n": 1, "add": 1, "gate": "go"}] * 30)
    daemon.wait_metric("jobs_waiting", 29)
    wait_for("their receipts", lambda: rig.redis.zcard(f"{{{rig.namespace}}}:receipts") == 30)
    daemon.stop() if ending == "drain" else daemon.kill()
    rig.handler.open("go")

    daemon = rig.start()

    daemon.wait_settled("done", 30)
    assert rig.state("balance") == 30
    assert_no_receipt_stays(rig, daemon)


def test_an_equal_message_is_not_taken_for_the_one_that_was_acked_just_before_a_crash(rig: Rig):
    daemon = rig.start(deposits_config(rig, NO_ID))
    rig.handler.open("go")
    rig.publish({"add": 1, "gate": "go"})
    daemon.wait_settled("done")
    rig.handler.close("go")
    rig.publish({"add": 1, "gate": "go"})
    rig.handler.wait_started(2)
    daemon.kill()
    rig.handler.open("go")

    daemon = rig.start()

    wait_for("both", lambda: rig.state("balance") == 2)
    holds_for("it stays so", lambda: rig.state("balance") == 2, 0.5)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_an_equal_message_that_never_arrived_does_not_pass_for_one_that_was_acked(
    rig: Rig, is_ordered
):
    daemon = rig.start(deposits_config(rig, NO_ID, queues={rig.queue: {"ordered": is_ordered}}))
    with rig.redis.monitor() as commands:
        rig.publish({"add": 5})
        next(it for it in commands.listen() if it["command"].endswith(" first acked"))
        daemon.kill()
    redeliver(rig, {"add": 5})

    rig.start()

    # It runs if the other's receipt was released before the kill.
    wait_for("its end", lambda: rig.amqp.depth(rig.dead_queue) or rig.state("balance") == 10)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_redelivery_is_not_matched_while_redis_lacks_its_receipts(rig: Rig, is_ordered):
    server, ordered = rig.private_redis(), {rig.queue: {"ordered": is_ordered}}
    daemon = rig.start(deposits_config(rig, NOT_REMEMBERED, queues=ordered))
    deposit(rig, [0], amount=1)
    daemon.wait_settled("done")
    daemon.stop()
    commit_and_die_before_the_acks(rig, [{"n": 1, "add": 5}], NOT_REMEMBERED, queues=ordered)
    rig.redis.save()
    whole = (server.folder / "dump.rdb").rename(rig.folder / "whole.rdb")
    server.restart()
    daemon = rig.start(ready=False)
    daemon.wait_metric("state_lost", 1)
    daemon.wait_metric("redis_up", 1)

    whole.rename(server.folder / "dump.rdb")
    server.restart()

    wait_for("the redelivery", lambda: daemon.settled("duplicate") or daemon.settled("done"))
    assert rig.state("balance") == 5


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_redelivery_does_not_wait_for_a_delivery_whose_end_redis_has_forgotten(rig: Rig, job):
    server, broker = rig.private_redis(), rig.proxy(rig.amqp.url)
    daemon = rig.start(deposits_config(rig, job, amqp={"url": broker.url}))
    rig.publish({"n": 1, "add": 5, "gate": "go"})
    rig.handler.wait_started()
    rig.cli("state", "set", "other", "1")
    broker.silence()
    rig.handler.open("go")
    wait_for("the commit", lambda: rig.state("balance"))
    rig.redis.save()
    broker.refuse()
    wait_for("its end", lambda: receipts(rig, "ended"))

    server.restart()
    broker.restore()

    wait_for("the redelivery", lambda: daemon.settled("duplicate") or daemon.settled("dead"))
    assert rig.state("balance") == 5


def test_a_redelivery_that_is_deferred_before_it_is_found_done_is_still_a_duplicate(rig: Rig):
    commit_and_die_before_the_acks(rig, [{"n": 1, "add": 5}], NOT_REMEMBERED)
    # Under this config the job is not due yet, so it goes to a delay queue as it arrives.
    daemon = rig.start(deposits_config(rig, NOT_REMEMBERED | {"run_at": "2099-01-01T00:00:00Z"}))
    daemon.wait_settled("deferred")
    assert daemon.stop() == 0

    daemon = rig.start(deposits_config(rig, NOT_REMEMBERED))
    rig.cli("delayed", "run", rig.queue)

    wait_for("the copy", lambda: daemon.settled("duplicate") or daemon.settled("done"))
    assert rig.state("balance") == 5


def test_where_equal_messages_cannot_be_told_apart_none_is_applied_again(rig: Rig):
    commit_and_die_before_the_acks(rig, [{"add": 5}] * 2, NO_ID)

    daemon = rig.start()

    daemon.wait_metric("jobs_total", 2)
    letters = rig.cli_json("dead", "list", rig.queue, "--json")
    assert {letter["reason"] for letter in letters} == {"maybe_done"}
    assert rig.state("balance") == 10
    rig.cli("dead", "replay", rig.queue, "--force")
    wait_for("the replays", lambda: rig.state("balance") == 10 + 5 * len(letters))


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_redelivery_waits_for_a_job_that_still_runs_on_another_replica(rig: Rig, job):
    broker = rig.proxy(rig.amqp.url)
    first = rig.start(deposits_config(rig, job, amqp={"url": broker.url}))
    rig.publish({"n": 1, "add": 5, "gate": "go"})
    rig.handler.wait_started()
    second = rig.start(deposits_config(rig, job))

    broker.refuse()
    wait_for("the redelivery", lambda: second.metric("held_bytes"))
    rig.handler.open("go")

    first.wait_settled("done")
    second.wait_settled("duplicate")
    assert (rig.state("balance"), len(rig.handler.started())) == (5, 1)


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_replica_that_was_taken_for_dead_makes_no_copy_under_the_lineage_that_it_lost(
    rig: Rig, job
):
    link, one_at_a_time = rig.proxy(rig.redis_url), {rig.queue: {"prefetch": 1}}
    sections = {"queues": one_at_a_time, "locks": {"lease": "30s"}}
    rig.start(deposits_config(rig, job, redis={"url": link.url}, **sections))
    payload = {"n": 1, "add": 5, "gate": "go", "fail": 1, "after": "100ms"}
    rig.publish(payload)
    rig.handler.wait_started()
    link.refuse()
    redeliver(rig, payload)
    rig.start(deposits_config(rig, job, **sections))
    wait_taken(rig)

    link.restore()
    rig.handler.open("go")

    wait_for("both messages to be applied", lambda: rig.state("balance") == 10)


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_replica_that_was_taken_for_dead_does_not_drop_its_message_as_a_duplicate(rig: Rig, job):
    link, broker = rig.proxy(rig.redis_url), rig.proxy(rig.amqp.url)
    payload, one_at_a_time = {"n": 1, "add": 5, "gate": "go"}, {rig.queue: {"prefetch": 1}}
    rig.amqp.declare(rig.queue)
    redeliver(rig, payload)
    first = rig.start(deposits_config(rig, job, redis={"url": link.url}, queues=one_at_a_time))
    rig.handler.wait_started()
    link.refuse()
    redeliver(rig, payload)
    rig.start(deposits_config(rig, job, amqp={"url": broker.url}, queues=one_at_a_time))
    wait_taken(rig)
    # While the second replica cannot ack, Redis keeps its receipt of the commit.
    broker.silence()
    first.wait_metric("leases_lost_total", 1)
    rig.handler.open("go")
    wait_for("the second message's commit", lambda: rig.state("balance") == 5)

    link.restore()
    wait_for("the first replica to settle its message", lambda: first.metric("jobs_total"))
    broker.restore()

    wait_for("both messages to be applied", lambda: rig.state("balance") == 10)


def test_a_replica_that_was_taken_for_dead_after_its_commit_does_not_ack(rig: Rig):
    link, broker = rig.proxy(rig.redis_url), rig.proxy(rig.amqp.url)
    job, one_at_a_time = NO_ID | {"publish_to": ["amq.fanout"]}, {rig.queue: {"prefetch": 1}}
    servers = {"redis": {"url": link.url}, "amqp": {"url": broker.url}}
    rig.start(deposits_config(rig, job, queues=one_at_a_time, **servers))
    payload = {"add": 5, "gate": "go", "reply": {"publish": [{"exchange": "amq.fanout"}]}}
    rig.publish(payload)
    rig.handler.wait_started()
    # The ack waits until the broker has confirmed the event.
    broker.silence()
    rig.handler.open("go")
    wait_for("the commit", lambda: rig.state("balance"))
    link.refuse()
    redeliver(rig, payload)
    rig.start(deposits_config(rig, job, queues=one_at_a_time))
    wait_taken(rig)

    broker.restore()
    link.restore()

    wait_for("both messages to be applied", lambda: rig.state("balance") == 10)


def test_a_message_that_has_waited_for_an_equal_one_does_not_pass_for_it_after_a_crash(rig: Rig):
    broker, one_at_a_time = rig.proxy(rig.amqp.url), {rig.queue: {"prefetch": 1}}
    first = rig.start(deposits_config(rig, NO_ID, amqp={"url": broker.url}, queues=one_at_a_time))
    payload = {"add": 5, "gate": "go"}
    rig.publish(payload)
    rig.handler.wait_started()
    redeliver(rig, payload)
    second = rig.start(deposits_config(rig, NO_ID))
    wait_for("the redelivery", lambda: second.metric("held_bytes"))
    holds_for("it waits", lambda: not second.metric("jobs_total"), 2)
    broker.silence()
    rig.handler.open("go")
    wait_for("the commit", lambda: rig.state("balance"))

    first.kill()

    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.headers["leasehold-reason"], rig.state("balance")) == ("maybe_done", 5)


def cut_off_with_a_delivery(rig: Rig, job: dict, payload: dict) -> tuple[Daemon, Proxy, Proxy]:
    """Gives a replica whose delivery has no receipt yet, and its links to Redis and RabbitMQ."""
    link, broker = rig.proxy(rig.redis_url), rig.proxy(rig.amqp.url)
    daemon = rig.start(deposits_config(rig, job, redis={"url": link.url}, amqp={"url": broker.url}))
    link.refuse()
    daemon.wait_metric("redis_up", 0)
    rig.publish(payload)
    daemon.wait_metric("jobs_waiting", 1)
    return daemon, link, broker


def run_and_forget_on_another_replica(rig: Rig, job: dict) -> None:
    other = rig.start(deposits_config(rig, job))
    other.wait_settled("done")
    assert_no_receipt_stays(rig, other)


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_job_that_has_waited_for_redis_does_not_start_if_the_broker_has_taken_it_back(
    rig: Rig, job
):
    daemon, link, broker = cut_off_with_a_delivery(rig, job, {"n": 1, "add": 5})
    broker.drop_unnoticed()
    run_and_forget_on_another_replica(rig, job)

    link.restore()

    wait_for("its receipt", lambda: receipts(rig, "held"))
    holds_for("it does not start", lambda: len(rig.handler.started()) == 1, 1)
    broker.restore()
    daemon.wait_settled("requeued")
    assert rig.state("balance") == 5


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
@pytest.mark.parametrize("is_running", [False, True])
def test_a_receipt_that_came_too_late_does_not_let_a_later_equal_message_run_twice(
    rig: Rig, job, is_running
):
    payload = {"n": 1, "add": 5, "gate": "go"}
    rig.handler.open("go")
    daemon, link, broker = cut_off_with_a_delivery(rig, job, payload)
    broker.refuse()
    run_and_forget_on_another_replica(rig, job)
    rig.handler.close("go")
    link.restore()
    [stale] = wait_for("the receipt of its end", lambda: receipts(rig, "ended"))
    wait_for("that to be old", lambda: time.time() > int(stale.split()[2]) / 1000 + 3)
    broker.restore()
    rig.publish(payload)
    rig.handler.wait_started(2)

    if is_running:
        broker.refuse()
        other = rig.start()
        wait_for("the redelivery", lambda: other.metric("held_bytes"))
        rig.handler.open("go")
    else:
        broker.silence()
        rig.handler.open("go")
        wait_for("the commit", lambda: rig.state("balance") == 10)
        daemon.kill()
        broker.refuse()
        other = rig.start()

    other.wait_metric("jobs_total", 1)
    assert rig.state("balance") == 10


@pytest.mark.parametrize("job", [NOT_REMEMBERED, NO_ID], ids=str)
def test_a_message_whose_first_receipt_came_after_its_redelivery_is_applied_once(rig: Rig, job):
    first, link, broker = cut_off_with_a_delivery(rig, job, {"n": 1, "add": 5, "gate": "go"})
    broker.refuse()
    second = rig.start(deposits_config(rig, job))
    rig.handler.wait_started(1)
    link.restore()
    wait_for("the late receipts", lambda: receipts(rig, "ended"))
    first.kill()
    second.kill()
    broker.restore()
    third = rig.start(deposits_config(rig, job, amqp={"url": broker.url}))
    rig.handler.wait_started(2)
    broker.silence()
    rig.handler.open("go")
    wait_for("the commit", lambda: rig.state("balance") == 5)
    third.kill()
    broker.refuse()

    last = rig.start(deposits_config(rig, job))

    last.wait_metric("jobs_total", 1)
    assert rig.state("balance") == 5


def receive_a_worn_redelivery_with_no_redis(rig: Rig, job: dict) -> tuple[Daemon, Proxy]:
    """Gives the replica, and its link to Redis. Some jobs of the queue can run without Redis."""
    link, broker = rig.proxy(rig.redis_url), rig.proxy(rig.amqp.url)
    servers = {"redis": {"url": link.url}, "amqp": {"url": broker.url}}
    jobs = {"mail": rig.job(type="mail", remember="0s")}
    daemon = rig.start(deposits_config(rig, job, jobs=jobs, **servers))
    link.refuse()
    broker.refuse()
    wait_for("its consumer to go", lambda: not rig.amqp.consumers(rig.queue))
    rig.publish({"n": 1, "add": 5})
    for _ in range(10):
        with rig.amqp.channel() as channel:
            wait_for("a delivery", lambda channel=channel: channel.basic_get(rig.queue)[0])
    broker.restore()
    return daemon, link


def test_a_worn_redelivery_waits_for_its_match_if_its_queue_would_not_drop_it(rig: Rig):
    daemon, link = receive_a_worn_redelivery_with_no_redis(rig, NO_ID)

    wait_for("the redelivery", lambda: daemon.metric("held_bytes"))
    holds_for("it is not copied", lambda: not daemon.metric("jobs_total"), 4)
    link.restore()
    daemon.wait_settled("done")
    assert rig.state("balance") == 5


@pytest.mark.parametrize(("job", "outcome"), [({}, "deferred"), (NO_ID, "dead")], ids=str)
def test_a_worn_redelivery_that_cannot_wait_is_copied_only_if_it_is_remembered(
    rig: Rig, job, outcome
):
    rig.amqp.declare(rig.queue)
    daemon, link = receive_a_worn_redelivery_with_no_redis(rig, job)

    daemon.wait_settled(outcome)

    link.restore()
    if outcome == "dead":
        assert "maybe_done" in rig.cli("dead", "summary", rig.queue).stdout
        rig.cli("dead", "replay", rig.queue, "--force")
    daemon.wait_settled("done")
    assert rig.state("balance") == 5


def test_a_redelivery_is_not_copied_before_redis_has_matched_it(rig: Rig):
    link, broker = rig.proxy(rig.redis_url), rig.proxy(rig.amqp.url)
    job, jobs = NO_ID | {"run_at": "2099-01-01T00:00:00Z"}, {"mail": rig.job(type="mail")}
    servers = {"redis": {"url": link.url}, "amqp": {"url": broker.url}}
    daemon = rig.start(deposits_config(rig, job, jobs=jobs, **servers))
    link.refuse()
    broker.refuse()
    wait_for("its consumer to go", lambda: not rig.amqp.consumers(rig.queue))
    redeliver(rig, {"add": 5})
    broker.restore()
    rig.publish({}, type="mail")
    daemon.wait_settled("done", job_name="mail")

    holds_for("it is not copied", lambda: not daemon.settled("deferred"), 1)
    link.restore()
    daemon.wait_settled("deferred")


@pytest.mark.parametrize("job", [SHORT, NO_ID], ids=str)
def test_a_letter_whose_job_has_committed_since_is_not_applied_by_a_replay(rig: Rig, job):
    die_between_letter_and_ack(rig, job, {"n": 1, "add": FORTUNE}, {})
    daemon = rig.start(deposits_config(rig, job))
    daemon.wait_settled("done")
    daemon.stop()
    outlast_remember(rig)

    daemon = rig.start()
    rig.cli("dead", "replay", rig.queue)

    daemon.wait_settled("duplicate")
    assert rig.state("balance") == FORTUNE


def test_the_second_of_two_letters_is_a_duplicate_but_a_later_death_is_a_new_job(rig: Rig):
    def bury(count: int) -> None:
        daemon = rig.start(deposits_config(rig, SHORT, bounds=SMALL_STATE))
        deposit(rig, [1] * count, amount=FORTUNE)
        daemon.wait_settled("dead", count)
        daemon.stop()

    def replay_one(outcome: str) -> None:
        daemon = rig.start(deposits_config(rig, SHORT))
        rig.cli("dead", "replay", rig.queue, "--limit", "1")
        daemon.wait_settled(outcome)
        daemon.stop()
        outlast_remember(rig)

    bury(2)
    replay_one("done")
    replay_one("duplicate")
    assert rig.state("balance") == FORTUNE
    bury(1)
    replay_one("done")
    assert rig.state("balance") == 2 * FORTUNE


@pytest.mark.xdist_group("managed")
def test_replaying_a_too_large_letter_late_only_sends_its_follow_up(
    rig: Rig, vhost, limit_message_size
):
    limit_message_size(20_000)
    jobs = {"mail": rig.job(type="mail")}
    script = "import json,sys; json.load(sys.stdin); print(json.dumps({'outcome': 'done',"
    script += " 'state': {'balance': 5}, 'enqueue': [{'job': 'mail', 'payload': 'x' * 30000}]}))"
    handler = {"kind": "exec", "command": ["python3", "-c", script], "input": "job"}
    job = SHORT | {"handler": handler | {"processes": None, "in_flight": None}}
    daemon = rig.start(deposits_config(rig, job, jobs=jobs))
    deposit(rig, [1])
    daemon.wait_settled("dead")
    daemon.stop()
    rig.cli("state", "set", "balance", "7")
    outlast_remember(rig)

    limit_message_size(16 << 20)
    daemon = rig.start()
    rig.cli("dead", "replay", rig.queue)

    daemon.wait_settled("done", job_name="mail")
    daemon.wait_settled("duplicate", job_name="work")
    assert rig.state("balance") == 7


def test_a_follow_up_that_a_redelivered_parent_sends_again_is_applied_once(rig: Rig):
    """The exchange is missing, so the replica dies between the follow-up and the parent's ack."""
    exchange = f"{rig.namespace}-events"
    jobs = {"fee": rig.job(type="fee", write=["fees"], remember="0s")}
    daemon = rig.start(deposits_config(rig, SHORT | {"publish_to": [exchange]}, jobs=jobs))
    reply = {
        "enqueue": [{"job": "fee", "payload": {"add": 1}}],
        "publish": [{"exchange": exchange}],
    }
    rig.publish({"n": 1, "add": 5, "reply": reply})
    daemon.wait_settled("done", job_name="fee")
    wait_for("the follow-up's ack to be safe", lambda: receipts(rig, "settled"))
    daemon.kill()
    with rig.amqp.channel() as channel:
        channel.exchange_declare(exchange, "fanout")
    outlast_remember(rig)

    daemon = rig.start()

    daemon.wait_settled("duplicate", 2)
    assert (rig.state("balance"), rig.state("fees")) == (5, 1)


@pytest.mark.parametrize("job", [{}, NO_ID], ids=str)
def test_a_parent_that_comes_again_after_its_copy_has_ended_sends_no_follow_up(rig: Rig, job):
    fee = {"fee": rig.job(type="fee", write=["fees"], remember="0s")}
    reply = {"enqueue": [{"job": "fee", "payload": {"add": 1}}]}
    die_between_letter_and_ack(rig, job, {"n": 1, "add": FORTUNE, "reply": reply}, fee)
    with rig.amqp.channel() as channel:
        wait_for("the parent, which is held back", lambda: channel.basic_get(rig.queue)[0])
        daemon = rig.start(deposits_config(rig, job, jobs=fee))
        rig.cli("dead", "replay", rig.queue)
        daemon.wait_settled("done", 2)
        wait_for("the fee's receipts to go", lambda: len({it[:15] for it in receipts(rig)}) == 1)

    daemon.wait_settled("duplicate")
    holds_for("no follow-up comes", lambda: daemon.metric("jobs_total") == 3, 0.5)
    assert (rig.state("balance"), rig.state("fees")) == (FORTUNE, 1)


def test_a_duplicate_sends_its_follow_up_though_redis_is_emptied_just_after_it_is_found(rig: Rig):
    server = rig.private_redis("save 3600 1")
    reply = {"enqueue": [{"job": "mail", "payload": {"name": "mail"}}]}
    jobs = {"mail": rig.job(type="mail", write=["mails"])}
    payloads = [{"n": 1, "add": 5, "reply": reply}]
    commit_and_die_before_the_acks(rig, payloads, NOT_REMEMBERED, jobs=jobs)
    link = rig.proxy(server.url)
    with rig.redis.monitor() as commands:
        config = deposits_config(rig, NOT_REMEMBERED, jobs=jobs, redis={"url": link.url})
        link.slow(0.1)
        daemon = rig.start(config, ready=False)
        next(it for it in commands.listen() if it["command"].endswith(" kept"))
        link.refuse()

    with server.emptied():
        link.restore()
        daemon.wait_metric("state_lost", 1)
        done = daemon.settled("done")
        holds_for("no job is done during the loss", lambda: daemon.settled("done") == done, 3)

    daemon.wait_settled("done", job_name="mail")


def test_retries_deferrals_and_follow_ups_leave_no_receipt(rig: Rig):
    jobs = {"fee": rig.job(type="fee", write=["fees"])}
    daemon = rig.start(deposits_config(rig, jobs=jobs))
    reply = {"result": 1, "enqueue": [{"job": "fee", "payload": {"add": 1}}]}
    payloads = [
        {"n": n, "add": 1, "fail": n % 3, "after": "100ms", "reply": reply} for n in range(30)
    ]

    rig.amqp.publish_all(rig.queue, payloads)

    daemon.wait_settled("done", 60)
    assert (rig.state("balance"), rig.state("fees")) == (30, 30)
    assert_no_receipt_stays(rig, daemon)


def test_chains_of_follow_ups_side_by_side_lose_no_step(rig: Rig):
    daemon = rig.start(deposits_config(rig, NO_ID | NOT_REMEMBERED))
    chain = {"add": 1}
    for _ in range(4):
        chain = {"add": 1, "reply": {"enqueue": [{"job": "work", "payload": chain}]}}

    rig.amqp.publish_all(rig.queue, [chain] * 10)

    daemon.wait_settled("done", 50)
    assert rig.state("balance") == 50
    assert_no_receipt_stays(rig, daemon)


@pytest.mark.parametrize("is_redelivered", [False, True])
def test_a_producers_duplicate_does_not_send_the_follow_up_again(rig: Rig, is_redelivered):
    jobs = {"fee": rig.job(type="fee", write=["fees"], remember="0s")}
    daemon = rig.start(deposits_config(rig, jobs=jobs))
    payload = {"n": 1, "reply": {"enqueue": [{"job": "fee", "payload": {"add": 1}}]}}
    rig.publish(payload)
    daemon.wait_settled("done", 2)
    daemon.stop()

    rig.publish(payload)
    if is_redelivered:
        with rig.amqp.channel() as channel:
            channel.basic_get(rig.queue)
    daemon = rig.start()

    daemon.wait_settled("duplicate")
    holds_for("no follow-up comes", lambda: daemon.metric("jobs_total") == 1, 0.5)


def test_a_job_that_enqueues_its_own_duplicate_fails_and_is_told_what_to_write(rig: Rig):
    daemon = rig.start(deposits_config(rig, {"retry": {"attempts": 1}}))
    step = {"job": "work", "id": "another", "payload": {"n": 1, "step": 2}}

    rig.publish({"n": 1, "add": 5, "reply": {"enqueue": [step]}})

    [letter] = rig.amqp.take(rig.dead_queue)
    error = letter.headers["leasehold-error"]
    assert 'id = "${payload.n}"' in error and "${payload.step}" in error
    assert (rig.state("balance"), daemon.settled("done")) == (None, 0)


def test_a_ring_of_jobs_goes_round_once(rig: Rig):
    jobs = {"back": rig.job(type="back", id="${payload.n}")}
    daemon = rig.start(deposits_config(rig, jobs=jobs))
    back = {"n": 1, "reply": {"enqueue": [{"job": "work", "payload": {"n": 1}}]}}

    rig.publish({"n": 1, "add": 5, "reply": {"enqueue": [{"job": "back", "payload": back}]}})

    daemon.wait_settled("duplicate")
    holds_for("the ring has ended", lambda: daemon.metric("jobs_total") == 3, 1)
