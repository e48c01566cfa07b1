"""One replica starts the jobs of a plain quorum queue in their order, key by key."""

import pytest

from rig import wait_for, wait_for_count


def configure(rig):
    return rig.config(jobs={"work": rig.job(write="${payload.key}")})


def jobs_on(key, numbers, **script):
    return [{"key": key, "n": number, "add": 1, **script} for number in numbers]


def misplaced(rig):
    """The jobs that found another count on their key than their number."""
    found = ((run.payload, run.job["state"]) for run in rig.handler.started())
    return [job for job, state in found if (state[job["key"]] or 0) != job["n"]]


def test_through_bursts_that_widen_its_window_just_after_its_start(rig):
    configure(rig)
    for start in range(6):
        daemon = rig.start()
        for burst in range(20):
            rig.amqp.publish_all(rig.queue, jobs_on(f"{start}.{burst}", range(30)))
        daemon.wait_settled("done", 600)
        assert daemon.stop() == 0

    assert misplaced(rig) == []


@pytest.mark.parametrize("interruption", ["pause", "restart"])
def test_through_a_pause_or_a_restart_with_a_backlog_in_a_wide_window(rig, interruption):
    daemon = rig.start(configure(rig))
    first = [*jobs_on("a", [0], gate="go"), *jobs_on("a", range(1, 50))]
    rig.amqp.publish_all(rig.queue, [*first, *jobs_on("a", [50], gate="on")])
    rig.amqp.publish_all(rig.queue, jobs_on("a", range(51, 200)))
    daemon.wait_metric("jobs_waiting", 199)
    rig.handler.open("go")
    daemon.wait_settled("done", 50)
    # These take the room that the first jobs have left in the oldest subscriptions.
    rig.amqp.publish_all(rig.queue, jobs_on("a", range(200, 250)))
    daemon.wait_metric("jobs_waiting", 199)

    if interruption == "pause":
        rig.cli("pause", rig.queue)
        rig.handler.open("on")
        wait_for("the jobs to be back", lambda: rig.amqp.depth(rig.queue) == 199)
        rig.cli("resume", rig.queue)
    else:
        daemon.process.terminate()
        daemon.wait_metric("draining", 1)
        rig.handler.open("on")
        assert daemon.wait_exit() == 0
        rig.start()

    wait_for_count("commits", lambda: rig.state("a") or 0, 250)
    assert misplaced(rig) == []
