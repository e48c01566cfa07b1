"""What the daemon says, in variables, of this process's place in its handler."""

import os
import socket
from typing import NamedTuple


class Role(NamedTuple):
    runs_jobs: bool
    is_monitor: bool
    child_index: int
    processes: int
    in_flight: int
    # The handler's name and the daemon's process id tell this monitor from others on one host.
    node_name: str


def own_role() -> Role:
    def read(name: str, default: str) -> str:
        return os.environ.get(f"LEASEHOLD_{name}", default)

    role = read("ROLE", "child")
    return Role(
        runs_jobs=role != "monitor",
        is_monitor=role != "child",
        child_index=int(read("CHILD_INDEX", "0")),
        processes=int(read("PROCESSES", "1")),
        in_flight=int(read("IN_FLIGHT", "1")),
        node_name=f"{read('HANDLER', 'celery')}-{read('PID', '0')}@{socket.gethostname()}",
    )
