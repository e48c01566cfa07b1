"""Each example does what it says. Those that are not here have a test beside their subject."""

import gzip
import subprocess
import sys

from rig import ROOT, Rig, free_port, published, wait_for


def test_the_python_example_counts_visits(rig: Rig):
    daemon = rig.start(published.example(rig, "python"))
    rig.amqp.publish_all(rig.queue, [{"page": "/home"}] * 20)
    daemon.wait_settled("done", 20)

    assert rig.cli_json("enqueue", "visit", '{"page": "/home"}', "--wait") == [21]


def test_the_shell_example_archives_a_body_and_rejects_an_id_that_is_a_path(rig: Rig):
    config = published.example(rig, "shell")
    del config["redis"]
    daemon = rig.start(config)

    rig.publish(b"\x00\xff report", message_id="report-7")
    rig.publish(b"", message_id="../report-8")

    daemon.wait_settled("done")
    assert gzip.decompress((rig.folder / "archive/report-7.gz").read_bytes()) == b"\x00\xff report"
    [letter] = rig.amqp.take(rig.dead_queue)
    assert "not a plain name" in letter.headers["leasehold-error"]


def test_the_http_example_takes_jobs_that_were_sent_before_it_started(rig: Rig):
    config, port = published.example(rig, "http"), str(free_port())
    handler = config["jobs"]["welcome"]["handler"]
    handler["url"] = handler["url"].replace("8080", port)
    daemon = rig.start(config)
    rig.publish({"email": "ada@example.com"}, message_id="m-1")
    rig.publish({"email": "nobody"})

    command = [sys.executable, "endpoint.py", port]
    with subprocess.Popen(command, cwd=rig.folder, stdout=subprocess.PIPE, text=True) as endpoint:
        try:
            daemon.wait_settled("done")
            daemon.wait_settled("dead")
        finally:
            endpoint.kill()
        assert endpoint.communicate()[0] == "welcome, ada@example.com (job m-1)\n"


def test_the_catalog_example_imports_indexes_and_reports_when_its_schedule_fires(rig: Rig):
    config, heard = published.example(rig, "catalog"), rig.new_queue("heard")
    config["handlers"]["app"]["env"] = {"PYTHONPATH": str(ROOT / "python")}
    assert "T03:00:00+0" in rig.cli("check", config=config).stdout
    rows = ['{"sku": "a", "name": "A"}', '{"sku": "b", "name": ""}']
    [tried] = rig.cli_json("try", "--json", "index", *rows, config=config, expect=1)
    assert [failure["index"] for failure in tried["reply"]["failed"]] == [1]
    rig.cli("try", "index", rows[0], config=config)
    rig.amqp.declare(heard, "classic")
    with rig.amqp.channel() as channel:
        channel.queue_bind(heard, "amq.topic", "catalog.imported")

    daemon = rig.start(config)
    # As after a night on which no replica ran.
    [schedule] = wait_for("the schedule", lambda: rig.redis.keys(f"{{{rig.namespace}}}:schedule:*"))
    assert daemon.stop() == 0
    rig.redis.hset(schedule, "after", 0)
    daemon = rig.start(config)

    summary = {"rows": 8, "parts": {"done": 2, "dead": 1}}
    assert rig.amqp.take(heard)[0].payload == summary == rig.state("report:products.csv")
    daemon.wait_settled("done", 7, job_name="index")
    daemon.wait_settled("done", 2, job_name="alert")
    daemon.wait_log("index gave up on")
    sitemap = rig.folder / "sitemap.txt"
    wait_for("the sitemap", lambda: sitemap.exists() and len(sitemap.read_text().split()) == 8)
