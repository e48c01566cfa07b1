"""A folder in which Node programs find our package and its peers, as if npm had installed them."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from rig import ROOT, Config, Rig, wait_for

PACKAGE = ROOT / "node"
APPS = Path(__file__).with_name("node_apps")
TSC = PACKAGE / "node_modules/typescript/bin/tsc"


def install(folder: Path, peers: Path = PACKAGE) -> None:
    """The package is copied and not linked, so that it uses the same peers as the program."""
    ours = folder / "node_modules/leasehold"
    # An example may have brought the packages of a developer who has tried it.
    shutil.rmtree(ours.parent, ignore_errors=True)
    shutil.copytree(PACKAGE / "dist", ours / "dist")
    shutil.copy(PACKAGE / "package.json", ours)
    for module in (peers / "node_modules").iterdir():
        (ours.parent / module.name).symlink_to(module)


def run(*command: object, cwd: Path, **options: Any) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, f"{words}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def handler(script: str, **settings: Any) -> Config:
    return {"kind": "process", "command": ["node", script], "in_flight": 64, **settings}


def shared(rig: Rig, script: str, jobs: dict[str, Config], in_flight: int = 64, **more) -> Config:
    """Installs the apps, and gives a config whose jobs share one child and have no retry."""
    if not (rig.folder / "node_modules").exists():
        install(rig.folder)
    for app in APPS.glob("*.mjs"):
        shutil.copy(app, rig.folder)
    base = {"queue": rig.queue, "handler": "app", "retry": {"attempts": 1}}
    return rig.config(
        handlers={"app": handler(script, in_flight=in_flight)},
        jobs={name: base | {"type": name} | settings for name, settings in jobs.items()},
        **more,
    )


def notes(rig: Rig, name: str) -> list[Any]:
    """What an app has noted under this name."""
    file = rig.folder / f"{name}.notes"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def wait_notes(rig: Rig, name: str, count: int = 1) -> list[Any]:
    wait_for(f"{count} notes of {name}", lambda: len(notes(rig, name)) >= count)
    return notes(rig, name)


def open_gate(rig: Rig, name: str) -> None:
    (rig.folder / f"{name}.gate").touch()


def dead_error(rig: Rig) -> str:
    return rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]


def from_guide(language: str, containing: str) -> str:
    """The block of docs/node.md that has this text."""
    page = (ROOT / "docs/node.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    [block] = [block for block in blocks if containing in block]
    return block
