"""Private RabbitMQ and Redis servers, each in a folder of its own and on loopback only.

A server is made stopped. `with` starts it and kills it at the end; in between it can be stopped
and started again, and keeps its ports and data.
"""

import os
import secrets
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import Signals
from typing import Self

import redis

from rig.ports import LOOPBACK, free_port, is_listening
from rig.waiting import wait_for

BOOT_TIMEOUT = 120
REDIS_PROGRAMS = {"redis": "redis-server", "valkey": "valkey-server"}


class Server:
    """A program that listens on `port`, in a process group of its own."""

    # Who it runs as, if not we.
    user: str | None = None

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.log = folder / "output.log"
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        return dict(os.environ)

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def launch(self) -> None:
        """Starts without waiting, so that several servers can boot together."""
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=self.user,
            )

    def wait_ready(self) -> None:
        def ready() -> bool:
            if self._process is None or self._process.poll() is not None:
                raise RuntimeError(f"{self.command()[0]} exited:\n{self.log.read_text()[-3000:]}")
            return self.is_ready()

        wait_for(f"{self.command()[0]} to start (see {self.log})", ready, BOOT_TIMEOUT, every=0.1)

    def signal(self, number: Signals) -> None:
        """Signals the whole group; SIGSTOP and SIGCONT freeze and thaw it."""
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def stop(self) -> None:
        """An orderly shutdown."""
        self._end(Signals.SIGTERM)

    def kill(self) -> None:
        """A crash."""
        self._end(Signals.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def _end(self, number: Signals) -> None:
        if self._process is not None:
            self.signal(number)
            self._process.wait(BOOT_TIMEOUT)
            self._process = None
            wait_for(f"port {self.port} to close", lambda: not is_listening(self.port))

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Redis(Server):
    """`config` holds lines of redis.conf, which override ours; `arguments` can be `--sentinel`."""

    # The `redis_kind` fixture changes this, and with it every server that a test then makes.
    default_program = REDIS_PROGRAMS["redis"]

    def __init__(
        self,
        folder: Path,
        config: str = "",
        arguments: Sequence[str] = (),
        program: str | None = None,
    ) -> None:
        super().__init__(folder)
        self.program = program or self.default_program
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self.config_file = folder / "redis.conf"
        self.config_file.write_text(f'bind {LOOPBACK}\nport {self.port}\nsave ""\n{config}\n')
        self._arguments = arguments

    def command(self) -> list[str]:
        return [self.program, str(self.config_file), *self._arguments]

    def is_ready(self) -> bool:
        """Redis listens before it has loaded its files."""
        return super().is_ready() and not self._is_loading()

    def _is_loading(self) -> bool:
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port), 5) as link:
            link.sendall(b"PING\r\n")
            return link.recv(64).startswith(b"-LOADING")
        return False

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Restarts with no data, and afterwards with all that it had. It must save as it stops."""
        snapshot = self.folder / "dump.rdb"
        self.stop()
        whole = snapshot.rename(self.folder / "whole.rdb")
        self.start()
        yield
        self.kill()
        whole.rename(snapshot)
        self.start()

    def client(self) -> redis.Redis:
        return redis.Redis.from_url(self.url, decode_responses=True)


class Epmd(Server):
    """Erlang's name server. The nodes that share one also share its cookie, and can cluster."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.cookie = secrets.token_hex(16)

    def command(self) -> list[str]:
        return ["epmd", "-address", LOOPBACK, "-port", str(self.port)]


class RabbitMQ(Server):
    """One node.

    `config` overrides keys of rabbitmq.conf, and `advanced` is the text of advanced.config. For a
    cluster, start one `Epmd` and give it to every node.
    """

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, object] | None = None,
        *,
        advanced: str = "[].",
        plugins: Sequence[str] = (),
        epmd: Epmd | None = None,
    ) -> None:
        super().__init__(folder)
        self.url = f"amqp://guest:guest@{LOOPBACK}:{self.port}/%2f"
        self.node = f"rabbit{self.port}@localhost"
        self.config: dict[str, object] = {
            "listeners.tcp.default": f"{LOOPBACK}:{self.port}",
            "distribution.listener.interface": LOOPBACK,
            "log.console": "true",
            "log.file": "false",
            **(config or {}),
        }
        self._distribution_port = free_port()
        self._owns_epmd = epmd is None
        self._epmd = epmd or Epmd(folder / "epmd")
        (folder / "advanced.config").write_text(advanced + "\n")
        (folder / "enabled_plugins").write_text(f"[{','.join(plugins)}].\n")
        (folder / "rabbitmq-env.conf").touch()
        cookie = folder / ".erlang.cookie"
        cookie.write_text(self._epmd.cookie)
        cookie.chmod(0o600)

    def command(self) -> list[str]:
        return ["rabbitmq-server"]

    def environment(self) -> dict[str, str]:
        # Every path is ours, so that nothing of a RabbitMQ installed on the machine is touched.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RABBITMQ_")}
        return inherited | {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._epmd.port),
            # Erlang's schedulers spin while idle unless told not to.
            "ERL_FLAGS": "+sbwt none +sbwtdcpu none +sbwtdio none"
            " -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            # Makes the start script exec Erlang, so that the process we signal is the broker.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    def launch(self) -> None:
        """`config` is written at each launch, so it can change between runs."""
        lines = (f"{key} = {value}\n" for key, value in self.config.items())
        (self.folder / "rabbitmq.conf").write_text("".join(lines))
        if self._owns_epmd and not self._epmd.is_ready():
            self._epmd.start()
        super().launch()

    def ctl(self, *arguments: str) -> str:
        """Runs rabbitmqctl against this node, at about a second of CPU a call."""
        command = ["rabbitmqctl", "--quiet", "--node", self.node, *arguments]
        done = subprocess.run(
            command, env=self.environment(), capture_output=True, text=True, timeout=BOOT_TIMEOUT
        )
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _end(self, number: Signals) -> None:
        super()._end(number)
        if self._owns_epmd:
            self._epmd.kill()
