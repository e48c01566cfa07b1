"""The configs that the project publishes, in examples/ and docs/, moved onto a test's own queue."""

import re
import shutil
import tomllib
from pathlib import Path

from rig.daemon import ROOT, Config
from rig.rig import Rig


def _on_queue(config: Config, queue: str) -> Config:
    for job in config["jobs"].values():
        job["queue"] = queue
    if "queues" in config:
        [settings] = config["queues"].values()
        config["queues"] = {queue: settings}
    return config


def example(rig: Rig, name: str) -> Config:
    """Copies an example into the folder where the test's daemons run, and gives its config."""
    folder: Path = ROOT / "examples" / name
    shutil.copytree(folder, rig.folder, dirs_exist_ok=True)
    config = tomllib.loads((folder / "leasehold.toml").read_text())
    return rig.config(**_on_queue(config, rig.queue))


def producers() -> dict[str, Config]:
    """The config under each heading of docs/producers.md."""
    page = (ROOT / "docs/producers.md").read_text()
    sections = re.findall(r"^### ([^\n]+)\n.*?^```toml\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return {heading: tomllib.loads(block) for heading, block in sections}


def producer(rig: Rig, heading: str) -> Config:
    """One of those, with the scripted handler, and with a job `other` for every other type."""
    config = _on_queue(producers()[heading], rig.queue)
    config["jobs"]["charge"]["handler"] = rig.handler.config()
    config["jobs"]["other"] = rig.job()
    return rig.config(**config)
