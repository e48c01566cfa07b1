"""Prints the chart's values.schema.json, with the daemon's own schema as that of `config`.

python3 deploy/helm/values_schema.py > deploy/helm/leasehold/values.schema.json

With --live-keys it prints files/live-keys.json: the config keys whose change restarts no pod.
"""

import json
import sys
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

CONFIG_SCHEMA = Path(__file__).resolve().parents[2] / "config" / "leasehold.schema.json"


def table(*required: str, **keys: Schema) -> Schema:
    """An object with these keys and no others."""
    schema = {"type": "object", "additionalProperties": False, "properties": keys}
    return schema | ({"required": list(required)} if required else {})


def by_name(pattern: str, value: Schema) -> Schema:
    return {"type": "object", "propertyNames": {"pattern": pattern}, "additionalProperties": value}


def at_least(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum}


TEXT = {"type": "string"}
TEXTS = {"type": "array", "items": TEXT}
SWITCH = {"type": "boolean"}
PORT = {"type": "integer", "minimum": 1, "maximum": 65535}
LABELS = {"type": "object", "additionalProperties": TEXT}
COUNT_OR_PERCENT = {"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%$"}
PULL_POLICIES = ["Always", "IfNotPresent", "Never"]
# Kubernetes's own structures, which the API server checks.
OBJECT = {"type": "object"}
OBJECTS = {"type": "array", "items": OBJECT}

CONFIG_FILE = {"type": "string", "pattern": r"\.(toml|yaml|yml)$"}
SECRET_KEY = table("name", "key", name=TEXT, key=TEXT)
SECRETS = [
    server + part
    for server in ("amqp", "redis")
    for part in ("Url", "Password", "Ca", "Cert", "Key")
] + ["sentinelPassword", "consoleToken"]
DATABASE_SECRETS = table(
    **dict.fromkeys(["url", "password", "ca", "cert", "key"], table("name", name=TEXT, key=TEXT))
)
RESOURCES = table(requests=OBJECT, limits=OBJECT, claims=OBJECTS)
PROBE = table(
    initialDelaySeconds=at_least(0),
    periodSeconds=at_least(1),
    timeoutSeconds=at_least(1),
    successThreshold=at_least(1),
    failureThreshold=at_least(1),
)
SCHEDULE = table(
    "schedule",
    "job",
    schedule=TEXT,
    job=TEXT,
    payload={},
    payloadJson=TEXT,
    timeZone=TEXT,
    suspend=SWITCH,
    startingDeadlineSeconds=at_least(10),
)
KEDA_PROMETHEUS = table(
    address={"type": "string", "pattern": "^(https?://.+)?$"},
    slotsPerReplica=at_least(0),
    authenticationRef=table(
        name=TEXT, kind={"enum": ["TriggerAuthentication", "ClusterTriggerAuthentication"]}
    )
    | {"dependencies": {"kind": ["name"]}},
    # The chart writes these three for each trigger.
    metadata=LABELS | {"propertyNames": {"not": {"enum": ["serverAddress", "query", "threshold"]}}},
)

VALUES = {
    "checkpointedJobs": TEXTS,
    "secrets": table(
        **dict.fromkeys(SECRETS, SECRET_KEY), databases=by_name("^[a-z0-9_]+$", DATABASE_SECRETS)
    ),
    "image": table(
        "repository",
        repository=TEXT,
        tag=TEXT,
        digest=TEXT,
        pullPolicy={"enum": PULL_POLICIES},
    ),
    "imagePullSecrets": OBJECTS,
    "command": TEXTS,
    "inject": table(enabled=SWITCH, image=TEXT, pullPolicy={"enum": PULL_POLICIES}),
    "initContainers": OBJECTS,
    "extraContainers": OBJECTS,
    "existingConfigMap": table("name", "key", name=TEXT, key=CONFIG_FILE),
    "configFile": {"anyOf": [{"const": ""}, CONFIG_FILE]},
    "replicaCount": at_least(0),
    "handlerFiles": by_name("^[-._a-zA-Z0-9]+$", TEXT),
    "sidecar": table(
        enabled=SWITCH,
        image=TEXT,
        pullPolicy={"enum": ["", *PULL_POLICIES]},
        command=TEXTS,
        args=TEXTS,
        port=PORT,
        startupProbe=OBJECT,
        livenessProbe=OBJECT,
        env=OBJECTS,
        envFrom=OBJECTS,
        resources=RESOURCES,
        volumeMounts=OBJECTS,
    ),
    "console": table(enabled=SWITCH, port=PORT),
    "schedules": by_name("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", SCHEDULE),
    "tracing": table(endpoint=TEXT),
    "autoscaling": table(
        enabled=SWITCH,
        minReplicas=at_least(1),
        maxReplicas=at_least(1),
        targetCPUUtilizationPercentage=at_least(1),
        behavior=OBJECT,
    ),
    "keda": table(
        enabled=SWITCH,
        minReplicas=at_least(0),
        maxReplicas=at_least(1),
        managementUrl=SECRET_KEY,
        queues=TEXTS,
        jobsPerReplica=at_least(0),
        queueTargets={"type": "object", "additionalProperties": at_least(1)},
        outboxes={
            "type": "object",
            "additionalProperties": {
                "anyOf": [table("name", name=TEXT, key=TEXT), {"const": False}]
            },
        },
        prometheus=KEDA_PROMETHEUS,
        pollingInterval=at_least(1),
        cooldownPeriod=at_least(0),
        behavior=OBJECT,
    ),
    "serviceMonitor": table(
        enabled=SWITCH, interval=TEXT, labels=LABELS, relabelings=OBJECTS, metricRelabelings=OBJECTS
    ),
    "prometheusRule": table(enabled=SWITCH, labels=LABELS, disabledAlerts=TEXTS),
    "dashboard": table(enabled=SWITCH, labels=LABELS),
    "networkPolicy": table(enabled=SWITCH, metricsFrom=OBJECTS, egress=OBJECTS),
    "podDisruptionBudget": table(enabled=SWITCH, maxUnavailable=COUNT_OR_PERCENT),
    "topologySpreadConstraints": OBJECTS,
    "rollingUpdate": table(maxSurge=COUNT_OR_PERCENT, maxUnavailable=COUNT_OR_PERCENT),
    "resources": RESOURCES,
    "startupProbe": PROBE,
    "livenessProbe": PROBE,
    "readinessProbe": PROBE,
    "podSecurityContext": OBJECT,
    "securityContext": OBJECT,
    "serviceAccount": table(create=SWITCH, name=TEXT, annotations=LABELS, automountToken=SWITCH),
    "env": OBJECTS,
    "envFrom": OBJECTS,
    "volumes": OBJECTS,
    "volumeMounts": OBJECTS,
    "podAnnotations": LABELS,
    "podLabels": LABELS,
    "nodeSelector": LABELS,
    "tolerations": OBJECTS,
    "affinity": OBJECT,
    "priorityClassName": TEXT,
    "nameOverride": TEXT,
    "fullnameOverride": TEXT,
    # What Helm and a parent chart pass to a subchart.
    "global": OBJECT,
    "enabled": SWITCH,
}


def values_schema(config: Schema) -> Schema:
    # References start at the root, so what they point to moves there.
    root = {key: config.pop(key) for key in ("$schema", "$defs", "definitions") if key in config}
    return table(config=config, **VALUES) | root


if __name__ == "__main__":
    config = json.loads(CONFIG_SCHEMA.read_text())
    live_keys = config.pop("x-live-keys")
    print(json.dumps(live_keys if "--live-keys" in sys.argv else values_schema(config), indent=2))
