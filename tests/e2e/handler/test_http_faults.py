"""The `http` handler when its endpoint asks for a wait, drops a call or refuses a certificate."""

import shutil
import ssl
from pathlib import Path

import pytest

from rig import Rig, wait_for
from rig.endpoint import Answer
from test_http import ONE_ATTEMPT, certificate, serve, start


@pytest.mark.parametrize(("retry_after", "least"), [("0", 30), ("1", 30), ("90", 90)])
def test_retry_after_can_only_lengthen_the_back_off(rig: Rig, retry_after, least):
    endpoint = serve(rig, Answer(503, {"Retry-After": retry_after}))
    daemon = start(rig, endpoint, retry={"delay": "60s"})

    rig.publish({})

    wait = daemon.wait_log("the attempt failed")["retry_in_ms"] / 1000
    assert least <= wait <= max(least, 60)


@pytest.mark.parametrize(
    ("answer", "is_held"),
    [
        (Answer(None), True),
        (Answer(200, {"Content-Length": "99", "Connection": "close"}, b"{"), True),
        (Answer(504), True),
        (Answer(500), False),
    ],
    ids=["no answer", "half an answer", "gateway timeout", "a whole answer"],
)
def test_keys_stay_held_while_the_endpoint_may_still_work(rig: Rig, answer, is_held):
    job = {"write": ["key"], "lease": "10m", "retry": ONE_ATTEMPT}
    daemon = start(rig, serve(rig, answer), {"input": "job"}, **job)

    rig.publish({})

    daemon.wait_settled("dead")
    assert daemon.stop() == 0
    assert [lock["key"] for lock in rig.cli_json("lock", "list", "--json")] == ["key"] * is_held


def demanding(rig: Rig, client: tuple[str, str]):
    """An endpoint that takes only this client, and the file that vouches for the endpoint."""
    server = certificate(rig, "server")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client[0])
    context.load_cert_chain(*server)
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return serve(rig, tls=context), server[0]


@pytest.mark.parametrize("size", [10, 4_000_000])
@pytest.mark.parametrize("has_certificate", [True, False])
def test_a_refused_client_certificate_spends_no_attempt(rig: Rig, has_certificate, size):
    endpoint, authority = demanding(rig, certificate(rig, "client"))
    tls = {"ca_file": authority}
    if has_certificate:
        tls["cert_file"], tls["key_file"] = certificate(rig, "stranger")
    daemon = start(rig, endpoint, {"tls": tls}, retry=ONE_ATTEMPT)

    rig.amqp.publish_all(rig.queue, [b"x" * size] * 5)

    wait_for("four pauses", lambda: daemon.settled("dead") or daemon.logs("handler is down")[3:])
    assert (daemon.settled("dead"), daemon.metric("handler_up"), endpoint.requests) == (0, 0, [])
    assert "alert" in daemon.logs("handler is down")[0]["error"]


def test_rotated_pem_files_are_used_with_no_restart(rig: Rig):
    new, used = certificate(rig, "new"), certificate(rig, "used")
    endpoint, authority = demanding(rig, new)
    trusted = shutil.copy(used[0], rig.folder / "trusted.pem")
    tls = {"ca_file": str(trusted), "cert_file": used[0], "key_file": used[1]}
    daemon = start(rig, endpoint, {"tls": tls}, retry=ONE_ATTEMPT)
    rig.publish({})
    daemon.wait_log("invalid peer certificate")

    Path(authority).replace(trusted)
    Path(new[0]).replace(used[0])
    daemon.wait_log("it keeps the earlier ones")
    Path(new[1]).replace(used[1])

    daemon.wait_settled("done")
