"""A cap on a daemon's memory, as a container has one. It needs Linux."""

import re
import threading
from pathlib import Path

from rig.daemon import Daemon

MIB = 1 << 20
POLL = 0.002


def peak_memory(daemon: Daemon) -> int:
    """The most bytes that have been resident at once; 0 for a daemon that has ended."""
    try:
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    except OSError:
        return 0
    peak = re.search(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE)
    return int(peak[1]) * 1024 if peak else 0


def cap_memory(daemon: Daemon, most: int) -> Daemon:
    """Sends the daemon SIGKILL as soon as it has had more than `most` bytes."""

    def watch() -> None:
        pause = threading.Event()
        while daemon.is_running() and not pause.wait(POLL):
            if peak_memory(daemon) > most:
                daemon.process.kill()

    threading.Thread(target=watch, daemon=True).start()
    return daemon
