"""A running `leasehold run`, seen as an operator sees it: logs, probes, metrics and signals."""

import http.client
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from rig.waiting import PATIENCE, wait_for, wait_for_count

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / os.environ.get("LEASEHOLD_BIN", "target/debug/leasehold")
EXAMPLES = ROOT / os.environ.get("LEASEHOLD_EXAMPLES", "target/debug/examples")

Config = dict[str, Any]


def write_config(path: Path, config: Config) -> Path:
    """Replaces the file in one step, as a daemon may be watching it."""
    draft = path.with_suffix(".draft")
    draft.write_text(tomli_w.dumps(config))
    return draft.replace(path)


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Ours, without the settings that a developer's shell may hold for a real daemon."""
    settings = ("LEASEHOLD__", "LEASEHOLD_CONFIG", "OTEL_")
    return {k: v for k, v in os.environ.items() if not k.startswith(settings)} | dict(extra or {})


class Daemon:
    """Runs in the config's folder. Leaving a `with` block kills it."""

    def __init__(
        self,
        config_file: Path,
        log_file: Path,
        *,
        binary: Path = BINARY,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.config_file = config_file
        self.log_file = log_file
        self._address: str | None = None
        with log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [binary, "run", "--config", config_file],
                cwd=config_file.parent,
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log_file.read_text(errors="replace")

    def logs(self, containing: str = "", **fields: object) -> list[dict[str, Any]]:
        """The JSON log lines that hold the text anywhere, and have these fields."""
        whole_lines = self.output().split("\n")[:-1]
        lines = (json.loads(line) for line in whole_lines if line[:1] == "{" and containing in line)
        return [line for line in lines if fields.items() <= line.items()]

    def wait_log(self, containing: str = "", **fields: object) -> dict[str, Any]:
        def found() -> list[dict[str, Any]]:
            exited = not self.is_running()
            lines = self.logs(containing, **fields)
            assert lines or not exited, f"the daemon exited:\n{self.output()[-3000:]}"
            return lines

        return wait_for(f"a log line with {containing!r} {fields or ''}", found)[0]

    @property
    def address(self) -> str:
        """Where metrics and probes are served, as host:port."""
        self._address = self._address or str(self.wait_log("serving metrics and probes")["address"])
        return self._address

    def get(self, path: str) -> tuple[int, str]:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def is_live(self) -> bool:
        return self.get("/livez")[0] == http.HTTPStatus.OK

    def is_ready(self) -> bool:
        return self.get("/readyz")[0] == http.HTTPStatus.OK

    def wait_ready(self, timeout: float = PATIENCE) -> None:
        wait_for("/readyz to be 200", self.is_ready, timeout)

    def wait_unready(self, timeout: float = PATIENCE) -> None:
        wait_for("/readyz to be 503", lambda: not self.is_ready(), timeout)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `leasehold_<name>` that have these labels."""
        name = f"leasehold_{name}"
        lines = [line for line in self.get("/metrics")[1].splitlines() if line.startswith(name)]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_metric(self, name: str, value: float, /, **labels: str) -> None:
        """Waits for a metric to be exactly `value`."""
        wait_for_count(f"{name}{labels}", lambda: self.metric(name, **labels), value)

    def settled(self, outcome: str, **labels: str) -> int:
        return int(self.metric("jobs_total", outcome=outcome, **labels))

    def wait_settled(self, outcome: str, count: int = 1, **labels: str) -> None:
        self.wait_metric("jobs_total", count, outcome=outcome, **labels)

    def reconfigure(self, config: Config) -> None:
        write_config(self.config_file, config)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: signal.Signals) -> None:
        self.process.send_signal(number)

    def wait_exit(self, timeout: float = PATIENCE) -> int:
        return self.process.wait(timeout)

    def stop(self, timeout: float = PATIENCE) -> int:
        """Sends SIGTERM, and returns the exit code."""
        self.process.terminate()
        return self.wait_exit(timeout)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
