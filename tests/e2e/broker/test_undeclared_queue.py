"""`declare = false`: a queue that is another's to declare."""

from rig import Rig


def test_the_daemon_waits_for_the_queue_and_leaves_its_arguments_to_its_owner(rig: Rig):
    daemon = rig.start(rig.config(queues={rig.queue: {"declare": False}}), ready=False)

    daemon.wait_log("does not exist yet")
    assert "declare = false" in rig.cli("enqueue", "work", "{}", expect=1).stderr
    assert not daemon.is_ready() and not rig.amqp.exists(rig.queue)

    rig.amqp.declare(rig.queue, "classic", max_priority=5)
    rig.publish({"reply": {"outcome": "reject"}})
    rig.amqp.take(rig.dead_queue)
    assert daemon.is_ready()
