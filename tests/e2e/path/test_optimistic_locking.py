"""`locking = "optimistic"`: no waiting, and a commit only if nothing has changed."""

import pytest

from rig import Rig, wait_for, wait_for_count


@pytest.fixture
def mixed(rig: Rig) -> dict:
    """Two jobs on the same keys. One attempt each: a rerun that spent it would be seen."""
    keys = {"write": ["k"], "read": ["fees"], "retry": {"attempts": 1}}
    jobs = {
        "optimistic": rig.job(locking="optimistic", **keys),
        "leased": rig.job(queue=rig.new_queue("leased"), **keys),
    }
    return rig.config(jobs=jobs)


@pytest.mark.parametrize(("key", "total"), [("k", 101), ("fees", 1)])
def test_a_change_to_any_of_its_keys_reruns_the_job(rig: Rig, mixed, key, total):
    daemon = rig.start(mixed)
    rig.publish({"gate": "go", "add": 1})
    rig.handler.wait_started()

    rig.cli("state", "set", key, "100")
    rig.handler.open("go")

    daemon.wait_settled("done")
    assert [run.job["state"][key] for run in rig.handler.started()] == [None, 100]
    assert (rig.state("k"), daemon.metric("conflicts_total")) == (total, 1)


def test_it_commits_nothing_under_a_holder_and_falls_back_to_the_lease(rig: Rig, mixed):
    daemon = rig.start(mixed)
    rig.amqp.publish(mixed["jobs"]["leased"]["queue"], {"gate": "go", "add": 10})
    rig.handler.wait_started()

    rig.publish({"name": "optimist", "add": 1})

    wait_for("it to stand in line", lambda: rig.cli_json("lock", "list", "--json")[0]["waiters"])
    assert (len(rig.handler.finished("optimist")), rig.state("k")) == (3, None)
    rig.handler.open("go")
    daemon.wait_settled("done", 2)
    assert rig.state("k") == 11


def test_optimistic_and_leased_jobs_on_one_key_lose_no_update(rig: Rig, mixed):
    daemons = [rig.start(mixed | {"pool": {"concurrency": 8}}) for _ in range(2)]

    for job in mixed["jobs"].values():
        rig.amqp.publish_all(job["queue"], [{"add": 1}] * 100)

    wait_for_count("done jobs", lambda: sum(d.settled("done") for d in daemons), 200)
    assert rig.state("k") == 200
    assert sum(daemon.metric("conflicts_total") for daemon in daemons) > 0
