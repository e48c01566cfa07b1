"""`[handlers.NAME]`: one pool of children for many jobs."""

import pytest

from rig import Rig, process_exists


def shared(rig: Rig, jobs: dict, **handler):
    return rig.config(
        handlers={"app": rig.handler.config(**{"processes": 2, "in_flight": 1} | handler)},
        defaults={"queue": rig.queue, "handler": "app"},
        jobs={"work": None} | {name: {"type": name, **keys} for name, keys in jobs.items()},
    )


def test_forty_jobs_on_two_queues_share_two_children(rig: Rig):
    other = rig.new_queue("other")
    jobs = {f"job{n}": {"queue": other if n % 2 else rig.queue} for n in range(40)}
    for n, keys in enumerate(jobs.values()):
        keys |= {"write": [f"key{n % 7}"]} if n % 3 else {}
    daemon = rig.start(shared(rig, jobs))

    for name, keys in jobs.items():
        rig.amqp.publish_all(keys["queue"], [{"name": name}] * 25, type=name)

    daemon.wait_settled("done", 1000)
    runs = rig.handler.started()
    assert len(runs) == 1000 and all(run.job["job"] == run.name for run in runs)
    assert all(run.job["queue"] == jobs[run.name]["queue"] for run in runs)
    children = {run.pid for run in runs}
    assert len(children) == 2 and rig.handler.most_at_once() <= 2
    assert daemon.stop() == 0 and not any(map(process_exists, children))


@pytest.mark.parametrize("same_queue", [True, False])
def test_a_backlog_of_one_job_does_not_starve_another(rig: Rig, same_queue):
    queue = rig.queue if same_queue else rig.new_queue("other")
    daemon = rig.start(shared(rig, {"busy": {}, "rare": {"queue": queue}}))
    rig.amqp.publish_all(rig.queue, [{"name": "busy", "sleep": 0.1}] * 500, type="busy")
    rig.handler.wait_started(2)

    rig.amqp.publish_all(queue, [{"name": "rare"}] * 20, type="rare")

    daemon.wait_settled("done", 20, job_name="rare")
    assert len(rig.handler.started("busy")) < 250


def test_a_job_that_waits_for_a_child_holds_no_key_and_uses_none_of_its_timeout(rig: Rig):
    jobs = {"slow": {}, "quick": {"write": ["a"], "timeout": "1s", "retry": {"attempts": 1}}}
    daemon = rig.start(shared(rig, jobs, processes=1))
    rig.publish({"gate": "slow"}, type="slow")
    rig.handler.wait_started()
    rig.publish({"add": 1}, type="quick")

    rig.cli("lock", "run", "--write", "a", "--timeout", "10s", "--", "sleep", "1.5")
    rig.handler.open("slow")

    daemon.wait_settled("done", 2)
    assert rig.state("a") == 1


def test_a_shared_childs_output_is_logged_under_the_job_that_it_runs(rig: Rig):
    daemon = rig.start(shared(rig, {"first": {}, "second": {}}))
    rig.publish({"print": "hello"}, type="second", message_id="m-1")
    daemon.wait_log("hello", job="second", handler="app", id="m-1")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"defaults": {"handler": "ap"}}, "defaults.handler: must be a table of keys, or the NAME"),
        ({"handlers": {"app": {"kind": "process"}}}, "handlers.app.command: give the program"),
        ({"jobs": {"job": {"handler": 5}}}, "jobs.job.handler: must be a table of keys, or"),
        ({"jobs": {"job": {"handler": {"knd": "exec"}}}}, "did you mean `kind`"),
    ],
)
def test_a_mistake_is_reported_where_it_stands(rig: Rig, change, said):
    assert said in rig.cli("check", config=shared(rig, {"job": {}}) | change, expect=2).stderr
