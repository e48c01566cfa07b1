"""The chart reads `config.defaults` as the daemon does."""

import pytest
from chart import render

from rig.rig import merged

HANDLER = {"kind": "exec", "command": ["true"]}
VALUES = {
    "config": {
        "amqp": {"url": "amqp://mq"},
        "defaults": {"queue": "shop", "timeout": "20m", "handler": HANDLER},
        "jobs": {"pay": {"type": "pay"}, "mail": {"queue": "mail", "timeout": "1m"}},
    }
}


def with_defaults(**keys):
    return merged(VALUES, {"config": {"defaults": keys}})


def test_the_drain_and_keda_follow_the_defaults():
    keda = {"enabled": True, "managementUrl": {"name": "mq"}}
    rendered = render(VALUES | {"keda": keda})

    assert rendered.config["shutdown"]["drain"] == "1200s"
    triggers = rendered.one("ScaledObject")["spec"]["triggers"]
    assert {each["metadata"]["queueName"].split("(")[0] for each in triggers} == {"^shop", "^mail"}


@pytest.mark.parametrize(
    ("keys", "restarts"),
    [({"retry": {"attempts": 2}}, False), ({"queue": "new"}, True), ({"remember": "1h"}, True)],
)
def test_a_default_restarts_pods_when_the_jobs_own_key_would(keys, restarts):
    assert (render(with_defaults(**keys)).worker != render(VALUES).worker) == restarts
