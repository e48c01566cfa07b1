"""All that one test needs, under names of its own, and cleaned up after it."""

import itertools
import json
import secrets
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import redis

from rig.amqp import Amqp
from rig.daemon import BINARY, Config, Daemon, environment, write_config
from rig.handler import Handler
from rig.proxy import Proxy
from rig.servers import RabbitMQ, Redis, Server

S = TypeVar("S", bound=Server)


def merged(base: Config, changes: Mapping[str, Any]) -> Config:
    """Tables merge deeply, and None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            below = result.get(key)
            result[key] = merged(below if isinstance(below, dict) else {}, value)
        else:
            result[key] = value
    return result


class Rig:
    """A typical test:

    daemon = rig.start(rig.config(jobs={"work": rig.job(write=["${payload.key}"])}))
    rig.publish({"key": "a", "add": 1})
    daemon.wait_settled("done")
    assert rig.state("a") == 1
    """

    def __init__(self, folder: Path, amqp_url: str, redis_url: str) -> None:
        self.folder = folder
        self.namespace = f"test-{secrets.token_hex(5)}"
        self.handler = Handler(folder / "handler")
        self.daemons: list[Daemon] = []
        self.amqp = self._shared_amqp = Amqp(amqp_url)
        self.redis_url = redis_url
        self.redis = self._shared_redis = redis.Redis.from_url(redis_url, decode_responses=True)
        self.cleanup = ExitStack()
        self._queues: set[str] = set()
        self._serial = itertools.count(1)
        self._latest_config: Config | None = None
        self.queue = self.new_queue("work")
        self.dead_queue = f"{self.queue}.dead"

    def new_queue(self, name: str) -> str:
        """A name for a further queue. It is not declared, but is deleted after the test."""
        queue = f"{self.namespace}-{name}"
        self._queues.add(queue)
        return queue

    def job(self, **settings: Any) -> Config:
        """A job on `queue`, with the scripted handler."""
        return merged({"queue": self.queue, "handler": self.handler.config()}, settings)

    def config(self, **sections: Any) -> Config:
        """A config for our servers; without `jobs` it has one job, `work`. None removes a key."""
        base = {
            "namespace": self.namespace,
            "amqp": {"url": self.amqp.url},
            "redis": {"url": self.redis_url},
            "admin": {"listen": "127.0.0.1:0"},
        }
        self._latest_config = merged(base, {"jobs": {"work": self.job()}, **sections})
        return self._latest_config

    def write_config(self, config: Config) -> Path:
        return write_config(self.folder / f"leasehold-{next(self._serial)}.toml", config)

    def start(
        self,
        config: Config | Path | None = None,
        *,
        ready: bool = True,
        binary: Path = BINARY,
        env: Mapping[str, str] | None = None,
    ) -> Daemon:
        """Starts a replica and waits until it is ready. The default is the latest `config()`."""
        log_file = self.folder / f"daemon-{len(self.daemons) + 1}.log"
        # Without Redis, a daemon keeps its crash marks in the temporary directory.
        env = {"TMPDIR": str(self.folder), **(env or {})}
        daemon = Daemon(self._config_file(config), log_file, binary=binary, env=env)
        self.daemons.append(daemon)
        if ready:
            daemon.wait_ready()
        return daemon

    def cli(
        self,
        *arguments: str,
        config: Config | Path | None = None,
        stdin: str = "",
        expect: int | None = 0,
        binary: Path = BINARY,
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a subcommand, by default with the latest `config()`, and checks its exit code."""
        done = subprocess.run(
            [binary, *arguments],
            cwd=self.folder,
            env=environment({"LEASEHOLD_CONFIG": str(self._config_file(config)), **(env or {})}),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert expect in (None, done.returncode), f"{arguments}: {done.returncode}\n{done.stderr}"
        return done

    def cli_json(self, *arguments: str, **options: Any) -> list[Any]:
        """The JSON Lines that a subcommand prints."""
        return [json.loads(line) for line in self.cli(*arguments, **options).stdout.splitlines()]

    def publish(self, payload: object, **properties: Any) -> None:
        self.amqp.publish(self.queue, payload, **properties)

    def state(self, key: str) -> Any:
        """A key's value, read straight from Redis."""
        value: Any = self.redis.get(f"{{{self.namespace}}}:state:{key}")
        return None if value is None else json.loads(value)

    def proxy(self, url: str) -> Proxy:
        return self.cleanup.enter_context(Proxy(url))

    def run_server(self, server: S) -> S:
        """Starts a server, and kills it after the test."""
        self.cleanup.enter_context(server)
        return server

    def private_rabbitmq(
        self, config: Mapping[str, object] | None = None, **options: Any
    ) -> RabbitMQ:
        """Moves the test to a broker of its own. A boot is costly: only to restart or configure."""
        folder = self.folder / f"rabbitmq-{next(self._serial)}"
        return self.use_rabbitmq(self.run_server(RabbitMQ(folder, config, **options)))

    def use_rabbitmq(self, server: RabbitMQ) -> RabbitMQ:
        """Moves the test to a running broker, such as one that a module's tests share."""
        self.amqp = Amqp(server.url)
        self.cleanup.callback(self.amqp.close)
        return server

    def private_redis(self, config: str = "") -> Redis:
        """Moves the test to a Redis of its own."""
        server = self.run_server(Redis(self.folder / f"redis-{next(self._serial)}", config))
        self.redis_url, self.redis = server.url, server.client()
        return server

    def _config_file(self, config: Config | Path | None) -> Path:
        if isinstance(config, Path):
            return config
        return self.write_config(config or self._latest_config or self.config())

    def _clear_shared_servers(self) -> None:
        self._shared_amqp.close()
        for queue in self._queues:
            self._shared_amqp.delete_family(queue)
        self._shared_amqp.close()
        if keys := list(self._shared_redis.scan_iter(f"{{{self.namespace}}}:*", count=10_000)):
            self._shared_redis.delete(*keys)
        self._shared_redis.close()

    def __enter__(self) -> Self:
        self.cleanup.callback(self._clear_shared_servers)
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self.daemons:
            daemon.kill()
        self.cleanup.close()
