"""What tests in more than one folder use. pytest puts this folder on the path, for conftest.py."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from rig import BINARY, Rig
from rig.daemon import environment

BATCH_HANDLER = Path(__file__).with_name("batch_handler.py")


def events_queue(rig: Rig) -> str:
    """A queue that gets all that is published to `amq.direct` under its name."""
    queue = rig.new_queue("events")
    rig.amqp.declare(queue, "classic")
    with rig.amqp.channel() as channel:
        channel.queue_bind(queue, "amq.direct", queue)
    return queue


def event(queue: str, payload: object) -> dict:
    return {"exchange": "amq.direct", "routing_key": queue, "payload": payload}


def background(rig: Rig, config: dict, *arguments: str) -> tuple[subprocess.Popen, Callable]:
    """A running command, and a function that gives the lines that it has printed."""
    config_file = rig.write_config(config)
    printed: Path = config_file.with_suffix(".out")
    with printed.open("w") as stdout:
        process = subprocess.Popen(
            [BINARY, *arguments],
            env=environment({"LEASEHOLD_CONFIG": str(config_file)}),
            stdin=subprocess.PIPE,
            stdout=stdout,
        )
    rig.cleanup.enter_context(process)
    rig.cleanup.callback(process.kill)
    return process, lambda: printed.read_text().split("\n")[:-1]
