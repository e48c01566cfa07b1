"""What an operator sees of a replica: probes, metrics and logs."""

import json
import os
import pty
import select
import subprocess
from datetime import datetime

from prometheus_client.parser import text_string_to_metric_families

from rig import BINARY, Rig, free_port, holds_for, wait_for
from rig.daemon import environment


def test_a_full_pool_leaves_both_probes_green(rig: Rig):
    daemon = rig.start(rig.config(pool={"concurrency": 1}))

    rig.amqp.publish_all(rig.queue, [{"gate": "never"}] * 10)

    rig.handler.wait_started()
    holds_for("live and ready", lambda: daemon.is_live() and daemon.is_ready(), 2)


def test_readiness_follows_redis(rig: Rig):
    redis = rig.proxy(rig.redis_url)
    daemon = rig.start(rig.config(redis={"url": redis.url}))

    redis.refuse()
    daemon.wait_unready()
    assert daemon.is_live()
    assert daemon.metric("redis_up") == 0

    redis.restore()
    daemon.wait_ready()
    assert daemon.metric("redis_up") == 1


def test_a_config_without_keys_runs_without_redis(rig: Rig):
    daemon = rig.start(rig.config(redis=None))

    rig.publish({})

    daemon.wait_settled("done")
    assert "leasehold_redis_up" not in daemon.get("/metrics")[1]
    assert rig.handler.finished()[0].job["fence"] is None


def test_each_delivery_is_counted_once_by_its_outcome(rig: Rig):
    job = rig.job(id="${payload.name}", retry={"delay": "100ms"})
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.amqp.publish_all(
        rig.queue,
        [
            {"name": "plain"},
            {"name": "plain"},
            {"name": "flaky", "fail": 2},
            {"name": "bad", "reply": {"outcome": "reject"}},
        ],
    )

    for outcome, count in {"done": 2, "duplicate": 1, "retried": 2, "dead": 1}.items():
        daemon.wait_settled(outcome, count, job_name="work")
    assert daemon.metric("job_duration_seconds_count", job_name="work") == 5
    for gauge in ("jobs_running", "jobs_waiting", "held_bytes"):
        daemon.wait_metric(gauge, 0)


def test_messages_add_no_metric_series(rig: Rig):
    job = rig.job(type="known", write=["${payload.key}"])
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.publish({"key": "from-a-message"}, type="known", message_id="from-a-message")
    rig.publish({}, type="from-a-message")
    rig.publish({}, headers={"leasehold-job": "from-a-message"})

    daemon.wait_settled("done")
    wait_for("the strays' retries", lambda: daemon.settled("retried", job_name="") >= 2)
    text = daemon.get("/metrics")[1]
    assert "from-a-message" not in text
    names = [family.name for family in text_string_to_metric_families(text)]
    assert all(name.startswith(("leasehold_", "process_")) for name in names)


def test_a_port_that_is_taken_is_named(rig: Rig):
    address = f"127.0.0.1:{free_port()}"
    config = rig.config(admin={"listen": address})
    rig.start(config)

    second = rig.start(config, ready=False)

    assert second.wait_exit() != 0
    assert address in second.output()


def test_logs_are_json_lines_and_a_jobs_lines_carry_its_name_and_id(rig: Rig):
    job = rig.job(retry={"attempts": 2, "delay": "100ms"})
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.publish({"fail": 2}, message_id='order\n"7"')

    daemon.wait_settled("dead")
    assert daemon.stop() == 0
    lines = [json.loads(line) for line in daemon.output().splitlines()]
    assert all(
        line["level"] and line["message"] and datetime.fromisoformat(line["timestamp"])
        for line in lines
    )
    for attempt in (1, 2):
        assert daemon.logs(f"failed attempt {attempt}", job="work", id='order\n"7"')


def test_logs_are_text_on_a_terminal(rig: Rig):
    screen, terminal = pty.openpty()
    command = [BINARY, "run", "--config", rig.write_config(rig.config())]
    daemon = subprocess.Popen(command, stderr=terminal, env=environment())
    rig.cleanup.callback(os.close, screen)
    rig.cleanup.callback(os.close, terminal)
    rig.cleanup.callback(daemon.wait)
    rig.cleanup.callback(daemon.kill)
    shown = bytearray()

    def shows_the_address() -> bool:
        if select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return b"serving metrics and probes" in shown

    wait_for("a line on the terminal", shows_the_address)
    assert b'"message"' not in shown
