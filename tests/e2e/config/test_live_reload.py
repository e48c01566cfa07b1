"""A changed config applies to a running daemon."""

import json
import signal

from rig import Rig, holds_for
from rig.daemon import write_config


def test_the_pool_grows_and_shrinks_with_no_job_disturbed(rig: Rig):
    daemon = rig.start(rig.config(pool={"concurrency": 1}))
    rig.amqp.publish_all(rig.queue, [{"gate": "first"}] * 4)
    rig.handler.wait_started(1)

    daemon.reconfigure(rig.config(pool={"concurrency": 4}))
    rig.handler.wait_started(4)
    daemon.reconfigure(rig.config(pool={"concurrency": 2}))
    daemon.wait_metric("pool_slots", 2)
    rig.amqp.publish_all(rig.queue, [{"gate": "second"}] * 4)
    rig.handler.open("first")

    rig.handler.wait_started(6)
    holds_for("two more started", lambda: len(rig.handler.started()) == 6, 0.5)
    rig.handler.open("second")
    daemon.wait_settled("done", 8)
    assert [run.attempt for run in rig.handler.started()] == [1] * 8


def test_timeouts_retries_limits_and_the_log_level_apply_to_the_next_job(rig: Rig):
    daemon = rig.start()
    job = rig.job(timeout="1s", retry={"attempts": 1}, limit={"running": 1})
    daemon.reconfigure(rig.config(jobs={"work": job}, log={"level": "debug"}))
    daemon.wait_metric("config_reloads_total", 1, result="applied")

    rig.amqp.publish_all(rig.queue, [{"sleep": 0.1}] * 3)
    daemon.wait_settled("done", 3)
    rig.publish({"gate": "never"})

    [dead] = rig.amqp.take(rig.dead_queue)
    assert "timed out after 1s" in dead.headers["leasehold-error"]
    assert rig.handler.most_at_once() == 1
    assert daemon.logs(level="DEBUG")


def test_an_invalid_file_is_logged_counted_and_ignored(rig: Rig):
    daemon = rig.start(rig.config(pool={"concurrency": 3}))

    daemon.reconfigure(rig.config(pool={"concurency": 9}))

    daemon.wait_metric("config_reloads_total", 1, result="invalid")
    assert "concurency" in daemon.wait_log(level="ERROR")["message"]
    rig.publish({})
    daemon.wait_settled("done")
    assert daemon.metric("pool_slots") == 3


def test_a_key_that_needs_a_restart_is_named_and_the_rest_applies(rig: Rig):
    daemon = rig.start()

    jobs = {"work": rig.job(write=["a"])}
    daemon.reconfigure(rig.config(jobs=jobs, pool={"concurrency": 5}, amqp={"password": "hunter2"}))

    assert daemon.wait_log("need a restart")["keys"] == "amqp.password, jobs.work.write"
    daemon.wait_metric("pool_slots", 5)
    rig.publish({})
    assert rig.handler.wait_started()[0].job["keys"]["write"] == []
    assert "hunter2" not in daemon.output()


def test_sighup_reloads(rig: Rig):
    daemon = rig.start()
    daemon.signal(signal.SIGHUP)
    daemon.wait_metric("config_reloads_total", 1, result="applied")
    assert daemon.is_ready()


def test_a_file_that_is_swapped_as_kubernetes_does_is_noticed(rig: Rig):
    for version, slots in (("old", 3), ("new", 7)):
        (rig.folder / version).mkdir()
        write_config(rig.folder / version / "c.toml", rig.config(pool={"concurrency": slots}))
        (rig.folder / f"..{version}").symlink_to(version)
    (rig.folder / "..old").replace(rig.folder / "..data")
    (rig.folder / "mounted.toml").symlink_to("..data/c.toml")
    daemon = rig.start(rig.folder / "mounted.toml")

    (rig.folder / "..new").replace(rig.folder / "..data")

    daemon.wait_metric("pool_slots", 7)


def test_check_prints_the_effective_config_with_secrets_masked(rig: Rig):
    config = rig.config(amqp={"url": "amqp://app:hunter2@mq/"}, jobs={"work": rig.job(write="a")})
    env = {"LEASEHOLD__LOCKS__LEASE": "3s", "LEASEHOLD__REDIS__PASSWORD": "hunter2"}

    printed = rig.cli("check", "--print", config=config, env=env).stdout

    assert "hunter2" not in printed
    effective = json.loads(printed)
    assert effective["amqp"]["url"] == ["amqp://app:***@mq/"]
    assert effective["jobs"]["work"].items() >= {("lease", "3s"), ("remember", "1h")}
