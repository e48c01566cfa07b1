"""Renders the chart with Helm, and looks into the result."""

import base64
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rig import BINARY, ROOT
from rig.daemon import environment

CHART = ROOT / "deploy" / "helm" / "leasehold"
EXAMPLES = sorted((CHART.parent / "examples").glob("*.yaml"))
JOB = {"queue": "bank", "write": ["${payload.a}"], "handler": {"kind": "exec", "command": ["true"]}}
BASE = {"config": {"jobs": {"work": JOB}}}

Values = dict[str, Any]
Manifest = dict[str, Any]


@dataclass
class Rendered:
    manifests: list[Manifest]

    def all(self, kind: str) -> list[Manifest]:
        return [each for each in self.manifests if each["kind"] == kind]

    def one(self, kind: str) -> Manifest:
        (manifest,) = self.all(kind)
        return manifest

    def secret(self, name: str) -> dict[str, str]:
        """The decoded keys of a Secret; none if the chart has not made it."""
        named = (each for each in self.all("Secret") if each["metadata"]["name"] == name)
        data = (item for secret in named for item in secret["data"].items())
        return {key: base64.b64decode(value).decode() for key, value in data}

    def environment(self, pod: Manifest) -> dict[str, str]:
        """The variables that a pod's first container gets from the chart's own objects."""
        variables = {}
        for entry in pod["spec"]["containers"][0]["env"]:
            source = entry.get("valueFrom", {}).get("secretKeyRef")
            if "value" in entry:
                variables[entry["name"]] = entry["value"].replace("$$", "$")
            elif source and (secret := self.secret(source["name"])):
                variables[entry["name"]] = secret[source["key"]]
        return variables

    @property
    def public_text(self) -> str:
        """All that someone who may not read Secrets can see."""
        return json.dumps([each for each in self.manifests if each["kind"] != "Secret"])

    @property
    def config_text(self) -> str:
        """The file that the workers mount."""
        (volume,) = (each for each in self.worker["spec"]["volumes"] if each["name"] == "config")
        return self.secret(volume["secret"]["secretName"])["leasehold.yaml"]

    @property
    def config(self) -> Any:
        return yaml.safe_load(self.config_text)

    def config_as_read(self, folder: Path) -> Any:
        """The config with the daemon's own defaults filled in."""
        path = folder / "leasehold.yaml"
        path.write_text(self.config_text)
        command = [str(BINARY), "check", "--print", "--config", str(path)]
        return json.loads(subprocess.check_output(command, env=environment()))

    @property
    def secrets(self) -> dict[str, str]:
        """The passwords that the chart has moved to files."""
        return self.secret("bank-leasehold")

    @property
    def worker(self) -> Any:
        """The Deployment's pod template: Kubernetes replaces the pods when this changes."""
        return self.one("Deployment")["spec"]["template"]

    @property
    def pods(self) -> list[Manifest]:
        jobs = [each["spec"]["jobTemplate"]["spec"]["template"] for each in self.all("CronJob")]
        return [self.worker, *jobs, *self.all("Pod")]


def helm(*arguments: str, values: Values) -> subprocess.CompletedProcess[str]:
    command = ["helm", *arguments, str(CHART), "--namespace", "shop", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values: Values) -> Rendered:
    """As the release `bank` in the namespace `shop`."""
    done = helm("template", "bank", values=values)
    assert done.returncode == 0, done.stderr
    return Rendered([each for each in yaml.safe_load_all(done.stdout) if each])


def refusal(values: Values) -> str:
    done = helm("template", "bank", values=values)
    assert done.returncode != 0, "the chart took these values"
    return done.stderr
