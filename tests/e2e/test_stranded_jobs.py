"""Jobs that a quorum queue does not take back when a node of its cluster crashes."""

import pytest

from rig import Daemon, Rig, wait_for
from rig.rabbitmq_cluster import rabbitmq_cluster, release_stranded_jobs

WARNING = "jobs may be stranded"


def pause(rig: Rig, daemon: Daemon) -> None:
    rig.cli("pause", rig.queue)
    daemon.wait_metric("queue_paused", 1)
    daemon.wait_metric("queue_prefetch", 0)


def test_a_stranded_job_is_reported_and_runs_once_the_leader_has_moved(rig: Rig):
    nodes = rig.cleanup.enter_context(rabbitmq_cluster(rig.folder / "cluster"))
    rig.use_rabbitmq(nodes[0])
    rig.amqp.declare(rig.queue)
    daemon = rig.start(rig.config(amqp={"url": nodes[1].url}))
    rig.publish({"gate": "end"})
    rig.handler.wait_started()
    pause(rig, daemon)
    wait_for("the subscription to end", lambda: rig.queue not in nodes[0].ctl("list_consumers"))

    nodes[1].kill()
    daemon.wait_log(WARNING, queue=rig.queue)
    daemon.kill()
    nodes[1].start()

    def is_back() -> bool:
        release_stranded_jobs(nodes)
        return rig.amqp.depth(rig.queue) == 1

    wait_for("the job to return to its queue", is_back, timeout=120)
    rig.handler.open("end")
    rig.cli("resume", rig.queue)
    rig.start().wait_settled("done")


@pytest.mark.parametrize(("kind", "holds_a_job"), [("classic", True), ("quorum", False)])
def test_a_lost_connection_that_strands_nothing_is_not_reported_so(rig: Rig, kind, holds_a_job):
    rig.amqp.declare(rig.queue, kind)
    link = rig.proxy(rig.amqp.url)
    daemon = rig.start(rig.config(amqp={"url": link.url}))
    if holds_a_job:
        rig.publish({"gate": "never"})
        rig.handler.wait_started()
    pause(rig, daemon)

    link.cut()

    daemon.wait_metric("reconnects_total", 1, server="amqp")
    assert not daemon.logs(WARNING)
