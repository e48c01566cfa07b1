"""A project's folder, in which `leasehold init` has been run."""

import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest

from rig import ROOT, Config, Daemon, Rig
from rig.rig import merged


class Project:
    """The apps of tests/interop/apps, pointed at one rig's servers and names."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        shutil.copytree(Path(__file__).with_name("apps"), rig.folder, dirs_exist_ok=True)
        self.env = {
            "PYTHONPATH": f"{ROOT / 'python'}{os.pathsep}{os.environ['PYTHONPATH']}",
            "APP_BROKER": rig.amqp.url,
            "APP_REDIS": rig.redis_url,
            "APP_PREFIX": f"{{{rig.namespace}}}:",
            "APP_QUEUE": rig.queue,
            "C_FORCE_ROOT": "yes",
        }
        self.file = rig.folder / "leasehold.toml"
        rig.cleanup.callback(self._delete_what_frameworks_declare)

    def init(self, *arguments: str) -> Config:
        self.rig.cli("init", "--python", sys.executable, *arguments, config=self.file, env=self.env)
        return tomllib.loads(self.file.read_text())

    def start(self, *, ready: bool = True, **changes: Any) -> Daemon:
        """Runs the config that `init` wrote, on this test's ports and namespace."""
        ours = {"namespace": self.rig.namespace, "admin": {"listen": "127.0.0.1:0"}}
        self.config = merged(tomllib.loads(self.file.read_text()), ours | changes)
        return self.rig.start(self.config, ready=ready, env=self.env)

    def python(self, *arguments: str) -> subprocess.Popen[bytes]:
        command, env = [sys.executable, *arguments], os.environ | self.env
        return subprocess.Popen(command, cwd=self.rig.folder, env=env)

    @contextmanager
    def celery(self, *arguments: str) -> Iterator[None]:
        """Runs the `celery` command for as long as the block lasts."""
        with self.python("-m", "celery", *arguments) as process:
            try:
                yield
            finally:
                process.kill()

    def notes(self, name: str) -> list[str]:
        """The lines that the app's code has added to a file."""
        file = self.rig.folder / f"{name}.notes"
        return file.read_text().splitlines() if file.exists() else []

    def _delete_what_frameworks_declare(self) -> None:
        for suffix in (".DQ", ".XQ", "-mail"):
            self.rig.amqp.delete_family(self.rig.queue + suffix)
        with self.rig.amqp.channel() as channel:
            for suffix in ("", "-mail"):
                channel.exchange_delete(self.rig.queue + suffix)


@pytest.fixture
def project(rig: Rig) -> Project:
    return Project(rig)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[], Project]]:
    """Makes projects that last until the module's tests have ended."""
    urls = os.environ["LEASEHOLD_TEST_AMQP_URL"], os.environ["LEASEHOLD_TEST_REDIS_URL"]
    with ExitStack() as rigs:
        yield lambda: Project(rigs.enter_context(Rig(tmp_path_factory.mktemp("project"), *urls)))


@pytest.fixture(scope="module")
def shared_project(new_project: Callable[[], Project]) -> Project:
    """For the tests of a module that can use one daemon."""
    return new_project()
