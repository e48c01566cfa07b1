"""One replica of the daemon, with links of its own to the servers, and its faults."""

import os
import random
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Self

from chaos.processes import children
from chaos.workload import LEASE
from rig import Config, Daemon, Proxy, wait_for
from rig.daemon import environment, write_config

# The seconds for which a fault waits for a group, before it strikes anyway.
GROUP_WAIT = 3
# The shortest that the daemon gives a sequencer.
SEQUENCER_LEASE = 1.0
# A fault is a function of how many seconds it lasts. It returns once it is over.
Faults = dict[str, Callable[[float], None]]


class Replica:
    """Started again whenever it is ended, as by a supervisor."""

    def __init__(self, folder: Path, binary: Path, config: Config) -> None:
        folder.mkdir()
        self.name = folder.name
        self.lives: list[Daemon] = []
        self.bad_exits: list[str] = []
        # What the next start runs.
        self.binary = binary
        self._config_file = write_config(folder / "leasehold.toml", config)

    @property
    def daemon(self) -> Daemon:
        return self.lives[-1]

    def faults(self, is_ordered: bool) -> Faults:
        in_order: Faults = {
            "replica: SIGSTOP past a sequencer's lease": lambda s: self._freeze(SEQUENCER_LEASE + s)
        }
        return {
            "replica: SIGKILL": self._crash,
            "replica: SIGSTOP": self._freeze,
            "replica: SIGKILL in a group": self._in_a_group(self._crash),
            "replica: SIGSTOP in a group": self._in_a_group(lambda s: self._freeze(LEASE + s)),
            **(in_order if is_ordered else {}),
            "replica: SIGTERM": self._roll,
            "handler child: SIGKILL": self._kill_children,
        }

    def start(self) -> None:
        log = self._config_file.with_name(f"{len(self.lives):03}.log")
        self.lives.append(Daemon(self._config_file, log, binary=self.binary))
        # From here on it handles signals.
        self.daemon.wait_log("serving metrics and probes")

    def command(self, *arguments: str) -> None:
        """Runs a subcommand with this replica's config."""
        command = [str(self.binary), *arguments, "--config", str(self._config_file)]
        subprocess.run(command, env=environment(), check=True)

    def readiness(self) -> str | None:
        """What /readyz says, or None if another fault has just ended the daemon."""
        with suppress(OSError, HTTPException, AssertionError):
            return self.daemon.get("/readyz")[1]
        return None

    def stop(self) -> None:
        try:
            self._expect(0, self.daemon.stop())
        except subprocess.TimeoutExpired:
            self.bad_exits.append(f"SIGTERM did not end it: {self.daemon.log_file}")
            self.daemon.kill()

    def _expect(self, expected: int, code: int) -> None:
        if code != expected:
            self.bad_exits.append(f"exit code {code}, not {expected}: {self.daemon.log_file}")
        if self.daemon.output().count("panicked at"):
            self.bad_exits.append(f"a panic: {self.daemon.log_file}")

    def _in_a_group(self, fault: Callable[[float], None]) -> Callable[[float], None]:
        """A group is open for milliseconds, which chance would seldom hit. See handler.py."""

        def aimed(seconds: float) -> None:
            request = self._config_file.with_name(f"fault-waits-for-{self.daemon.process.pid}")
            request.touch()
            with suppress(TimeoutError):
                wait_for("a group", lambda: not request.exists(), GROUP_WAIT, every=0.002)
            request.unlink(missing_ok=True)
            fault(seconds)

        return aimed

    def _crash(self, _: float) -> None:
        self.daemon.kill()
        self._expect(-SIGKILL, self.daemon.wait_exit())
        self.start()

    def _freeze(self, seconds: float) -> None:
        self.daemon.signal(SIGSTOP)
        time.sleep(seconds)
        self.daemon.signal(SIGCONT)

    def _roll(self, _: float) -> None:
        self.stop()
        self.start()

    def _kill_children(self, seconds: float) -> None:
        """All but one, so that some were probably at work."""
        found = children(self.daemon.process.pid)
        for child in random.Random(seconds).sample(found, max(len(found) - 1, 0)):
            with suppress(ProcessLookupError):
                os.kill(child.pid, SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self.lives:
            daemon.kill()


def link_faults(server: str, proxies: list[Proxy]) -> Faults:
    """For one replica's links to all the nodes of a server."""

    def lasting(begin: Callable[[Proxy], None]) -> Callable[[float], None]:
        def fault(seconds: float) -> None:
            for proxy in proxies:
                begin(proxy)
            time.sleep(seconds)
            for proxy in proxies:
                proxy.restore()

        return fault

    def lose_replies(seconds: float) -> None:
        """The server acts on requests, and the daemon never learns that it did."""
        for proxy in proxies:
            proxy.silence(requests=False)
        time.sleep(seconds)
        for proxy in proxies:
            proxy.cut()
            proxy.restore()

    return {
        f"{server} link: cut": lasting(Proxy.refuse),
        f"{server} link: silent": lasting(Proxy.silence),
        f"{server} link: slow": lasting(lambda proxy: proxy.slow(0.15)),
        f"{server} link: replies lost": lose_replies,
    }
