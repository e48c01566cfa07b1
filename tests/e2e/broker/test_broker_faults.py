"""Faults of the broker itself. These tests take turns on a broker of their own."""

import shlex
from collections.abc import Iterator
from signal import SIGTERM

import pytest

from rig import Amqp, Daemon, RabbitMQ, Rig, bank, holds_for, wait_for

pytestmark = pytest.mark.xdist_group("broker-faults")

LONG = 120
ACK_TIMEOUT_MS = 3000


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory) -> Iterator[RabbitMQ]:
    # By default the broker looks for late acks once a minute, and takes three minutes to try
    # again with an expired message that had nowhere to go.
    prompt = """[{rabbit, [
        {channel_tick_interval, 200}, {dead_letter_worker_publisher_confirm_timeout, 1000}
    ]}]."""
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq"), advanced=prompt) as broker:
        yield broker


@pytest.fixture
def broker(rig: Rig, own_broker: RabbitMQ) -> RabbitMQ:
    return rig.use_rabbitmq(own_broker)


@pytest.fixture
def impatient(broker: RabbitMQ) -> Iterator[None]:
    """The broker takes back a delivery that goes three seconds without an ack."""
    broker.ctl("eval", f"application:set_env(rabbit, consumer_timeout, {ACK_TIMEOUT_MS}).")
    yield
    broker.ctl("eval", "application:set_env(rabbit, consumer_timeout, 1800000).")


def is_idle(rig: Rig, daemon: Daemon) -> bool:
    in_broker = rig.amqp.delayed(rig.queue) + rig.amqp.depth(rig.queue)
    return in_broker + daemon.metric("jobs_waiting") + daemon.metric("jobs_running") == 0


def test_balances_stay_exact_through_cuts_an_outage_and_a_broker_restart(rig: Rig, broker):
    link = rig.proxy(broker.url)
    config = rig.config(amqp={"url": link.url}, jobs={"transfer": bank.job(rig.queue)})
    replicas = [rig.start(config) for _ in range(2)]
    transfers = bank.transfers(1200)
    batches = (transfers[start : start + 200] for start in range(0, 1200, 200))

    def done() -> int:
        return sum(replica.settled("done") for replica in replicas)

    def get_busy() -> None:
        before = done()
        rig.amqp.publish_all(rig.queue, next(batches))
        wait_for("transfers to be under way", lambda: done() > before, LONG)

    for _ in range(4):
        get_busy()
        link.cut()

    get_busy()
    link.refuse()
    replicas[0].wait_unready()
    holds_for("live replicas", lambda: all(replica.is_live() for replica in replicas), 2)
    link.restore()

    get_busy()
    rig.amqp.close()
    broker.restart()

    expected = bank.balances(transfers)
    wait_for("exact balances", lambda: bank.stored_balances(rig) == expected, LONG, every=0.2)
    for replica in replicas:
        replica.wait_ready(LONG)
    wait_for("an empty queue", lambda: rig.amqp.depth(rig.queue) == 0)
    assert [replica.stop() for replica in replicas] == [0, 0]
    assert bank.stored_balances(rig) == expected
    assert rig.amqp.depth(rig.dead_queue) == 0


def test_retries_and_dead_letters_survive_a_broker_crash(rig: Rig, broker):
    daemon = rig.start()
    rig.publish({"name": "retry", "fail": 1, "after": "3s"})
    rig.publish({"name": "dead", "reply": {"outcome": "reject"}})
    daemon.wait_settled("retried")
    daemon.wait_settled("dead")

    rig.amqp.close()
    broker.kill()
    broker.start()

    wait_for("attempt 2", lambda: 2 in [run.attempt for run in rig.handler.finished()], LONG)
    assert rig.amqp.take(rig.dead_queue)[0].payload["name"] == "dead"


@pytest.mark.parametrize("suffix", [".delay.200", ""], ids=["delay-queue", "work-queue"])
def test_a_delayed_job_whose_next_queue_is_deleted_arrives_once_that_is_back(
    rig: Rig, broker, suffix
):
    rig.cli("enqueue", "work", '{"name": "far"}', "--delay", "1m")
    rig.amqp.delete(rig.queue + suffix)
    # Straight into the delay queues, as 400 + 200 ms: `enqueue` would mend the gap first.
    rig.amqp.publish("0.1.1", {"name": "near"}, exchange=f"{rig.queue}.delay.400")
    wait_for("the job to reach the gap", lambda: rig.amqp.delayed(rig.queue) == 1)

    rig.start()

    rig.handler.wait_finished(name="near")


def test_in_a_memory_alarm_jobs_still_finish_and_retries_wait(rig: Rig, broker):
    daemon = rig.start(rig.config(queues={rig.queue: {"prefetch": 5}}))
    other_queue = rig.new_queue("other")
    other = rig.start(rig.config(jobs={"work": rig.job(queue=other_queue)}))
    rig.publish({"name": "failing", "gate": "fail", "fail": 1, "after": "100ms"})
    rig.amqp.publish_all(rig.queue, [{"gate": "finish"}] * 30)
    rig.amqp.publish(other_queue, {"gate": "fail", "fail": 1})
    rig.handler.wait_started(6)

    broker.ctl("set_vm_memory_high_watermark", "absolute", "1")
    try:
        rig.handler.open("fail")
        wait_for(
            "a blocked publisher", lambda: "blocked" in broker.ctl("list_connections", "state")
        )
        rig.handler.open("finish")

        daemon.wait_settled("done", 30)
        assert daemon.is_live()
        # A blocked connection cannot even be closed, and that must not hold up an exit.
        other.signal(SIGTERM)
        other.wait_unready()
        assert other.stop(timeout=5) == 0
    finally:
        broker.ctl("set_vm_memory_high_watermark", "0.6")

    daemon.wait_settled("done", 31)
    assert [run.attempt for run in rig.handler.started("failing")] == [1, 2]
    assert rig.amqp.depth(other_queue) + rig.amqp.delayed(other_queue) >= 1


def test_a_copy_of_another_users_message_is_accepted(rig: Rig, broker):
    """The broker refuses a `user_id` that is not the publisher's login."""
    broker.ctl("add_user", "shop", "secret")
    broker.ctl("set_permissions", "shop", ".*", ".*", ".*")
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"attempts": 2, "delay": "100ms"})}))
    shop = Amqp(broker.url.replace("guest:guest", "shop:secret"))

    shop.publish(rig.queue, {"fail": 9}, user_id="shop")
    shop.close()

    daemon.wait_settled("dead")
    assert [run.job["properties"]["user_id"] for run in rig.handler.started()] == ["shop"] * 2


def test_the_policy_that_the_daemon_advises_keeps_what_the_broker_would_drop(rig: Rig, broker):
    rig.amqp.declare(rig.queue, delivery_limit=1)
    daemon = rig.start()
    advice = daemon.wait_log("set_policy", level="WARN")["message"]
    wait_for("the dead-letter queue", lambda: rig.amqp.exists(rig.dead_queue))
    assert daemon.stop() == 0

    broker.ctl(*shlex.split(advice.partition("rabbitmqctl ")[2]))

    rig.publish({"n": 1})
    with rig.amqp.channel() as channel:
        for _ in range(2):
            delivery = wait_for("a delivery", lambda: channel.basic_get(rig.queue)[0])
            channel.basic_reject(delivery.delivery_tag, requeue=True)
    assert rig.amqp.take(rig.dead_queue)[0].payload == {"n": 1}


@pytest.mark.parametrize("existing", [False, True], ids=["declared", "existing"])
def test_a_job_longer_than_the_ack_timeout_runs_once(rig: Rig, impatient, existing):
    if existing:
        rig.amqp.declare(rig.queue)
    job = rig.job(write=["key"], timeout="1m")
    daemon = rig.start(rig.config(amqp={"ack_timeout": f"{ACK_TIMEOUT_MS}ms"}, jobs={"work": job}))

    rig.publish({"sleep": 7, "add": 1}, message_id="m")

    wait_for("the commit", lambda: rig.state("key"))
    wait_for("no copy left", lambda: is_idle(rig, daemon))
    assert len(rig.handler.started()) == rig.state("key") == 1


def test_deliveries_that_wait_do_not_hit_the_ack_timeout(rig: Rig, impatient):
    rig.amqp.declare(rig.queue)
    config = rig.config(
        amqp={"ack_timeout": f"{ACK_TIMEOUT_MS}ms"},
        pool={"concurrency": 1},
        queues={rig.queue: {"prefetch": 20}},
        jobs={"work": rig.job(timeout="1s")},
    )
    daemon = rig.start(config)

    # These have no id, so a delivery that the broker took back while it ran would run twice.
    rig.amqp.publish_all(rig.queue, [{"name": n, "sleep": 0.4} for n in range(16)])

    daemon.wait_settled("done", 16)
    assert sorted(run.name for run in rig.handler.started()) == list(range(16))
    assert daemon.settled("deferred") > 0


def test_a_channel_that_the_broker_closes_is_replaced(rig: Rig, impatient):
    """The daemon is not told of the short ack timeout, so the broker closes its channel."""
    rig.amqp.declare(rig.queue)
    daemon = rig.start(rig.config(jobs={"work": rig.job(id="${payload.name}")}))
    rig.publish({"name": "slow", "gate": "go"})
    rig.handler.wait_started()

    wait_for("a new channel", lambda: daemon.metric("reconnects_total") and daemon.is_ready())
    rig.handler.open("go")

    wait_for("the redelivery", lambda: daemon.settled("duplicate"))
    rig.publish({"name": "later"})
    rig.handler.wait_finished(name="later")
    assert len(rig.handler.started("slow")) == 1
