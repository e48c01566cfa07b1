"""Each key that a job writes has an expiry of its own."""

import pytest

from rig import Rig

KEYS = ["account:a", "session:a", "session:guest"]
NEVER = -1


def minutes_left(rig: Rig) -> list[int]:
    left = (rig.redis.ttl(f"{{{rig.namespace}}}:state:{key}") for key in KEYS)
    return [seconds if seconds < 0 else round(seconds / 600) * 10 for seconds in left]


def test_the_config_gives_an_expiry_for_each_prefix(rig: Rig):
    expiry = {"session:": "1h", "session:guest": "10m"}
    daemon = rig.start(rig.config(jobs={"work": rig.job(write=KEYS, state_expiry=expiry)}))

    rig.publish({"add": 1})

    daemon.wait_settled("done")
    assert minutes_left(rig) == [NEVER, 60, 10]


def test_a_reply_replaces_the_configs_expiry_for_the_keys_that_it_names(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(write=KEYS, state_expiry="1h")}))
    expiry = {"account:a": "never", "session:a": None, "session:guest": 600}

    rig.publish({"add": 1, "reply": {"state_expiry": expiry}})

    daemon.wait_settled("done")
    assert minutes_left(rig) == [NEVER, 60, 10]


@pytest.mark.parametrize(
    ("expiry", "error"),
    [({"sesion:a": "1h"}, "which `state` does not set"), ("1h", "an object of durations by key")],
)
def test_an_expiry_that_cannot_apply_commits_nothing(rig: Rig, expiry, error):
    rig.start(rig.config(jobs={"work": rig.job(write=KEYS, retry={"attempts": 1})}))

    rig.publish({"add": 1, "reply": {"state_expiry": expiry}})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert error in letter.headers["leasehold-error"]
    assert rig.state("account:a") is None
