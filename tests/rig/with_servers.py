"""`python -m rig.with_servers COMMAND...` runs a command beside a private RabbitMQ and Redis."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig.servers import RabbitMQ, Redis, Server


@contextmanager
def private_servers() -> Iterator[tuple[RabbitMQ, Redis]]:
    """Both servers, in a temporary folder; gone at the end, and on Ctrl-C, SIGTERM or SIGHUP."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="leasehold-") as folder,
        Redis(Path(folder, "redis")) as redis,
        RabbitMQ(Path(folder, "rabbitmq")) as rabbitmq,
    ):
        yield rabbitmq, redis


def keep_logs(*servers: Server) -> None:
    """Copies the servers' logs out of their folder, as they may show why the command failed."""
    kept = tempfile.mkdtemp(prefix="leasehold-server-logs-")
    for server in servers:
        shutil.copy(server.log, Path(kept, f"{server.folder.name}.log"))
    print(f"the servers' logs are in {kept}", file=sys.stderr)


def main(command: list[str]) -> int:
    with private_servers() as (rabbitmq, redis):
        urls = {"LEASEHOLD_TEST_AMQP_URL": rabbitmq.url, "LEASEHOLD_TEST_REDIS_URL": redis.url}
        with subprocess.Popen(command, env=os.environ | urls) as child:
            try:
                if status := child.wait():
                    keep_logs(rabbitmq, redis)
                return status
            except KeyboardInterrupt:
                # The command gets to clean up while its servers are still there.
                child.terminate()
                child.wait()
                raise


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
