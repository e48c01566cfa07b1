"""Each example does what it says. tests/interop has the Node one, and test_bank.py the bank."""

import gzip
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

from rig import Rig, free_port, published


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


def test_the_fencing_example_refuses_a_holder_that_wakes_late(rig: Rig):
    daemon = rig.start(published.example(rig, "fencing"))

    def row() -> tuple[int, int]:
        with closing(sqlite3.connect(rig.folder / "prices.db")) as database:
            return database.execute("SELECT cents, fence FROM prices").fetchone()

    rig.publish({"sku": "tea", "cents": 300})
    daemon.wait_settled("done")
    _, old_fence = row()
    rig.publish({"sku": "tea", "cents": 350})
    daemon.wait_settled("done", 2)

    late = json.dumps({"seq": 1, "fence": old_fence, "payload": {"sku": "tea", "cents": 300}})
    reply = subprocess.check_output(
        [sys.executable, "prices.py"], cwd=rig.folder, input=late, text=True
    )
    assert json.loads(reply)["outcome"] == "retry"
    assert row()[0] == 350
