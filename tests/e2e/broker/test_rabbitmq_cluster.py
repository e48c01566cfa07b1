"""A node of a three-node RabbitMQ cluster crashes, and stays down."""

import subprocess
import tomllib
from signal import SIGTERM

import pytest

from rig import wait_for
from rig.daemon import BINARY, environment
from rig.rabbitmq_cluster import rabbitmq_cluster

pytestmark = pytest.mark.xdist_group("cluster")

LEASE = {"lease": "2s"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with rabbitmq_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture
def nodes(rig, cluster):
    """The node that the test's own client uses, and the one that is to crash."""
    survivor, doomed, _ = cluster
    if not doomed.is_ready():
        doomed.start()
    rig.use_rabbitmq(survivor)
    return survivor, doomed


@pytest.mark.parametrize("leads_the_queues", [False, True], ids=["follower", "leader"])
def test_an_ordered_queue_goes_on_in_order_without_its_sequencers_node(
    rig, nodes, leads_the_queues
):
    survivor, doomed = nodes
    job = rig.job(id="${payload.name}", write="${payload.key}")
    sections = {"queues": {rig.queue: {"ordered": True}}, "jobs": {"work": job}, "locks": LEASE}
    if not leads_the_queues:
        assert rig.start(rig.config(**sections)).stop() == 0
    first = rig.start(rig.config(amqp={"url": doomed.url}, **sections))
    first.wait_metric("order_sequencer", 1)
    second = rig.start(rig.config(amqp={"url": survivor.url}, **sections))
    jobs = [{"name": n, "key": f"key{n % 4}", "add": 1, "gate": "go"} for n in range(220)]
    rig.amqp.publish_all(rig.queue, jobs[:120])
    first.wait_metric("order_jobs", 116, state="waiting")

    doomed.kill()

    second.wait_metric("order_sequencer", 1)
    rig.handler.open("go")
    rig.amqp.publish_all(rig.queue, jobs[120:])
    wait_for("every job", lambda: [rig.state(f"key{n}") for n in range(4)] == [55] * 4, 90)
    for run in rig.handler.started():
        assert (run.job["state"][run.payload["key"]] or 0) == run.name // 4
    second.wait_ready()


def drain(rig, daemon):
    daemon.signal(SIGTERM)
    daemon.wait_metric("queue_prefetch", 0)


def pause(rig, daemon):
    rig.cli("pause", rig.queue)
    daemon.wait_metric("queue_prefetch", 0)


def resize_pool(daemon, slots):
    config = tomllib.loads(daemon.config_file.read_text())
    daemon.reconfigure(config | {"pool": {"concurrency": slots}})
    daemon.wait_metric("queue_prefetch", 2 * slots)


def widen_window(rig, daemon):
    resize_pool(daemon, 32)


def narrow_window(rig, daemon):
    # A replica that is alone on its queue keeps a wide window.
    with rig.amqp.channel() as channel:
        channel.basic_consume(rig.queue, lambda *_: None)
        resize_pool(daemon, 1)


@pytest.mark.parametrize("change", [drain, pause, widen_window, narrow_window])
def test_the_queue_takes_back_all_that_a_replica_held_through_the_node(rig, nodes, change):
    _, doomed = nodes
    rig.amqp.declare(rig.queue)
    daemon = rig.start(rig.config(amqp={"url": doomed.url}, pool={"concurrency": 8}, locks=LEASE))
    for number in range(10):
        rig.publish({"name": number, "gate": "go"}, message_id=f"m{number}")
    daemon.wait_metric("jobs_waiting", 2)
    change(rig, daemon)

    doomed.kill()
    daemon.kill()

    wait_for("all jobs to be back in the queue", lambda: rig.amqp.depth(rig.queue) == 10)
    rig.handler.open("go")
    rig.cli("resume", rig.queue, config=rig.config(locks=LEASE))
    rig.start().wait_settled("done", 10)
    assert sorted(run.name for run in rig.handler.finished()) == list(range(10))


def test_the_queue_takes_back_the_dead_letters_that_a_command_was_reading(rig, nodes):
    _, doomed = nodes
    daemon = rig.start(rig.config())
    rig.amqp.publish_all(rig.queue, [{"reply": {"outcome": "reject"}}] * 40)
    daemon.wait_settled("dead", 40)
    assert daemon.stop() == 0
    config = rig.write_config(rig.config(amqp={"url": doomed.url}))
    replay = [BINARY, "dead", "replay", rig.queue, "--rate", "1/1h", "--config", config]
    with subprocess.Popen(replay, env=environment()) as command:
        rig.cleanup.callback(command.kill)
        wait_for("the first letter to be replayed", lambda: rig.amqp.depth(rig.queue) == 1)

        doomed.kill()
        command.kill()

    # The ack of the replayed letter may have gone with the node.
    wait_for("the other letters to be back", lambda: rig.amqp.depth(rig.dead_queue) >= 39)
