"""A namespace of the cluster that the caller named, and Helm releases in it."""

import json
import subprocess
from pathlib import Path
from typing import Any

from rig import ROOT, wait_for
from rig.rig import merged

CHART = ROOT / "deploy" / "helm" / "leasehold"
# The kubelet takes up to a minute and a half to update a mounted Secret.
PATIENCE = 240


def run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)}:\n{done.stdout}{done.stderr}"
    return done.stdout


class Namespace:
    """Every call names the context, so none can reach the current one."""

    def __init__(self, context: str, name: str) -> None:
        self.name = name
        self.kubectl_command = ["kubectl", "--context", context, "--namespace", name]
        self._helm_command = ["helm", "--kube-context", context, "--namespace", name]

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run(*self.kubectl_command, *arguments, stdin=stdin)

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return run(*self._helm_command, *arguments, stdin=stdin)

    def list(self, kind: str, selector: str) -> Any:
        return json.loads(self.kubectl("get", kind, "--selector", selector, "-ojson"))["items"]


class Release:
    def __init__(self, namespace: Namespace, name: str, values: dict[str, Any]) -> None:
        self.namespace = namespace
        self.name = name
        self.values = values
        self.deployment = f"deployment/{name}-leasehold"
        self.selector = f"app.kubernetes.io/instance={name}"

    def apply(self, chart: Path = CHART, **changes: Any) -> None:
        """Installs or upgrades, and waits until the pods that it replaces are gone."""
        self.values = merged(self.values, changes)
        arguments = ["upgrade", "--install", self.name, str(chart), "--values", "-"]
        self.namespace.helm(*arguments, stdin=json.dumps(self.values))
        self.wait_settled()

    def wait_settled(self) -> None:
        self.namespace.kubectl("rollout", "status", self.deployment, f"--timeout={PATIENCE}s")
        wait_for(f"the pods of {self.name} to settle", self._is_settled, PATIENCE, every=1)

    def pods(self) -> dict[str, Any]:
        found = self.namespace.list("pods", f"{self.selector},app.kubernetes.io/component=worker")
        return {pod["metadata"]["name"]: pod for pod in found}

    def exec(self, *command: str, pod: str | None = None) -> str:
        return self.namespace.kubectl("exec", pod or self.deployment, "--", *command)

    def endpoints(self) -> list[str]:
        """What the Service tells Prometheus to scrape."""
        return [
            f"{endpoint['addresses'][0]}:{port['port']}"
            for each in self.namespace.list("endpointslices", self.selector)
            for endpoint in each["endpoints"] or []
            for port in each["ports"]
            if port["name"] == "metrics"
        ]

    def _is_settled(self) -> bool:
        pods = self.pods().values()
        return len(pods) == self.values["replicaCount"] and all(map(_is_ready, pods))


def _is_ready(pod: Any) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
