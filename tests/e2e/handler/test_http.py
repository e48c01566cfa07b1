"""The `http` handler: what an endpoint is sent, and what its answer or its absence means."""

import json
import random
import ssl
import subprocess
import threading
from datetime import datetime
from urllib.parse import unquote

import pytest

from rig import Daemon, Rig, free_port, wait_for
from rig.endpoint import Answer, Endpoint

ONE_ATTEMPT = {"attempts": 1}


def start(rig: Rig, endpoint: Endpoint, handler=None, env=None, **job) -> Daemon:
    handler = {"kind": "http", "url": endpoint.url, **(handler or {})}
    job = {"queue": rig.queue, "retry": {"delay": "100ms"}, "handler": handler, **job}
    return rig.start(rig.config(jobs={"work": job}), env=env)


def serve(rig: Rig, *answers: Answer, **options) -> Endpoint:
    return rig.cleanup.enter_context(Endpoint(*answers, **options))


@pytest.mark.parametrize("size", [0, 256 * 1024])
def test_a_binary_body_reaches_the_endpoint_byte_for_byte(rig: Rig, size):
    endpoint = serve(rig)
    daemon = start(rig, endpoint)
    body = random.Random(1).randbytes(size)

    rig.publish(body)

    daemon.wait_settled("done")
    [request] = endpoint.requests
    assert (request.body, request.headers["Content-Type"]) == (body, "application/octet-stream")
    assert "Leasehold-Fence" not in request.headers


def test_the_jobs_facts_and_the_configs_headers_are_sent(rig: Rig):
    endpoint = serve(rig)
    handler = {"headers": {"Authorization": "Bearer secret"}}
    no_proxy_here = {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": ""}
    start(rig, endpoint, handler, no_proxy_here, id="${payload.id}", write=["key"], timeout="1h")
    job_id = "é 100%\r\nX-Injected: 1"

    rig.publish({"id": job_id}, content_type="application/cloudevents+json")

    [request] = endpoint.wait_requests()
    headers = request.headers
    assert (headers["Leasehold-Job"], headers["Leasehold-Attempt"]) == ("work", "1")
    assert (unquote(headers["Leasehold-Job-Id"]), headers["X-Injected"]) == (job_id, None)
    assert 0 < int(headers["Leasehold-Fence"]) < 2**53
    deadline = datetime.fromisoformat(headers["Leasehold-Deadline"]).timestamp()
    assert 3500 < deadline - request.time <= 3600
    assert headers["Authorization"] == "Bearer secret"
    assert headers["Content-Type"] == "application/cloudevents+json"


def test_a_404_then_a_429_with_retry_after_then_a_204_is_one_job_done(rig: Rig):
    endpoint = serve(rig, Answer(404), Answer(429, {"Retry-After": "3"}), Answer(204))
    daemon = start(rig, endpoint)

    rig.publish({})

    daemon.wait_settled("done")
    assert [request.headers["Leasehold-Attempt"] for request in endpoint.requests] == list("123")
    assert len({request.headers["Leasehold-Job-Id"] for request in endpoint.requests}) == 1
    [key] = {request.headers["Leasehold-Idempotency-Key"] for request in endpoint.requests}
    assert len(key) == 22
    assert endpoint.requests[2].time - endpoint.requests[1].time >= 3
    assert (daemon.settled("retried"), daemon.settled("dead")) == (2, 0)


@pytest.mark.parametrize(
    ("answer", "reason", "error"),
    [
        (Answer(422, body=b"no such account"), "rejected", "422 Unprocessable Entity: no such"),
        (Answer(307, {"Location": "/elsewhere"}), "exhausted", "redirects are not followed"),
        (Answer(None), "exhausted", "connection closed"),
    ],
)
def test_a_failure_says_what_the_endpoint_did_and_shows_no_secret(rig: Rig, answer, reason, error):
    endpoint = serve(rig, answer)
    handler = {"reject_on": [422], "url": f"{endpoint.url}/hunter2?token=hunter2"}
    daemon = start(rig, endpoint, handler, retry=ONE_ATTEMPT)

    rig.publish({})

    headers = rig.amqp.take(rig.dead_queue)[0].headers
    assert (headers["leasehold-reason"], len(endpoint.requests)) == (reason, 1)
    assert error in headers["leasehold-error"]
    assert "token=hunter2" not in daemon.output()
    assert "hunter2" not in headers["leasehold-error"]


def test_connections_are_used_again(rig: Rig):
    endpoint = serve(rig, *[Answer(200, body=b"x" * 100_000)] * 20)
    daemon = start(rig, endpoint, concurrency=1)

    rig.amqp.publish_all(rig.queue, [{}] * 20)

    daemon.wait_settled("done", 20)
    # A job can start just before the last one's connection is back in the pool.
    assert len({request.client_port for request in endpoint.requests}) <= 5


def test_with_input_job_the_answer_is_a_reply(rig: Rig):
    replies = [
        {"state": {"key": 1}},
        {"outcome": "retry"},
        {"outcome": "done", "state": {"key": 3}},
    ]
    endpoint = serve(rig, *(Answer(200, body=json.dumps(reply).encode()) for reply in replies))
    daemon = start(rig, endpoint, {"input": "job"}, write=["key"])

    rig.publish({"a": 1})
    daemon.wait_settled("done")
    rig.publish({"a": 2})
    daemon.wait_settled("done", 2)

    jobs = [json.loads(request.body) for request in endpoint.requests]
    assert [(job["payload"]["a"], job["state"]["key"]) for job in jobs] == [(1, None)] * 3 + [
        (2, 3)
    ]
    daemon.wait_log("the reply is malformed")


def test_an_endpoint_that_is_down_spends_no_attempt_and_holds_up_no_other_job(rig: Rig):
    endpoint = Endpoint()
    handler = {"kind": "http", "url": endpoint.url}
    jobs = {
        "web": {"queue": rig.queue, "type": "web", "retry": ONE_ATTEMPT, "handler": handler},
        "other": rig.job(),
    }
    queues = {rig.queue: {"type_from": "${properties.type}"}}
    daemon = rig.start(rig.config(jobs=jobs, queues=queues, pool={"concurrency": 4}))

    rig.amqp.publish_all(rig.queue, [{}] * 30, type="web")
    rig.publish({})
    daemon.wait_settled("done", job_name="other")
    wait_for("four pauses", lambda: len(daemon.logs("the handler is down")) >= 4)
    assert daemon.metric("handler_up", job_name="web") == 0

    with endpoint:
        daemon.wait_settled("done", 30, job_name="web")
    assert [request.headers["Leasehold-Attempt"] for request in endpoint.requests] == ["1"] * 30
    daemon.wait_metric("handler_up", 1, job_name="web")


def test_the_keys_of_an_abandoned_call_are_left_to_lapse(rig: Rig):
    gate = threading.Event()
    endpoint = serve(rig, Answer(gate=gate))
    rig.cleanup.callback(gate.set)
    daemon = start(rig, endpoint, write=["key"], timeout="500ms", lease="3s")

    rig.publish({})

    daemon.wait_settled("done")
    first, second = endpoint.requests
    assert second.time - first.time > 2
    assert int(second.headers["Leasehold-Fence"]) > int(first.headers["Leasehold-Fence"])


def certificate(rig: Rig, name: str) -> tuple[str, str]:
    """A self-signed certificate for the loopback address, and its key."""
    cert, key = (str(rig.folder / f"{name}.{kind}") for kind in ("pem", "key"))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    arguments = f"{request} {extensions} -subj /CN={name}".split()
    subprocess.run(["openssl", *arguments, "-out", cert, "-keyout", key], check=True)
    return cert, key


def test_https_checks_the_endpoint_and_shows_a_client_certificate(rig: Rig):
    server, client = certificate(rig, "server"), certificate(rig, "client")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client[0])
    context.load_cert_chain(*server)
    context.verify_mode = ssl.CERT_REQUIRED
    endpoint = serve(rig, tls=context)
    tls = {"cert_file": client[0], "key_file": client[1]}

    wary = start(rig, endpoint, {"tls": {**tls, "ca_file": client[0]}}, retry=ONE_ATTEMPT)
    rig.publish({})
    wary.wait_log("invalid peer certificate")
    assert (wary.stop(), endpoint.requests) == (0, [])

    start(rig, endpoint, {"tls": {**tls, "ca_file": server[0]}}).wait_settled("done")
