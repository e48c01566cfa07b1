"""Traces, as an OTLP receiver decodes them."""

import socket
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rig import Rig, wait_for
from rig.endpoint import Endpoint

TRACE, PRODUCER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PRODUCER}-01"
CONSUMER = 5


@pytest.fixture
def collector(rig: Rig) -> Endpoint:
    return rig.cleanup.enter_context(Endpoint())


def tracing(collector: Endpoint, **more: str) -> dict[str, str]:
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.removesuffix("/jobs"), **more}


def exported(collector: Endpoint) -> list:
    requests = (ExportTraceServiceRequest.FromString(sent.body) for sent in collector.requests)
    return [resource for request in requests for resource in request.resource_spans]


def spans(collector: Endpoint) -> list:
    found = (s for r in exported(collector) for scope in r.scope_spans for s in scope.spans)
    return sorted(found, key=lambda span: span.start_time_unix_nano)


def attributes(holder) -> dict:
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def test_the_producers_trace_runs_through_lock_handler_retry_and_follow_up(rig: Rig, collector):
    jobs = {
        "work": rig.job(write=["a"], retry={"delay": "100ms"}),
        "next": rig.job(queue=rig.new_queue("next")),
    }
    # Nothing is sent on a timer, so all that arrives was flushed by the drain.
    env = tracing(collector, OTEL_BSP_SCHEDULE_DELAY="600000")
    daemon = rig.start(rig.config(jobs=jobs), env=env)

    payload = {"fail": 1, "reply": {"enqueue": [{"job": "next", "payload": {}}]}}
    rig.publish(payload, message_id="m-1", headers={"traceparent": TRACEPARENT})
    daemon.wait_settled("done", 2)
    assert daemon.stop() == 0

    assert collector.requests[0].path == "/v1/traces"
    assert attributes(exported(collector)[0].resource)["service.name"] == "leasehold"
    assert {span.trace_id.hex() for span in spans(collector)} == {TRACE}
    first, retry, follow_up = (span for span in spans(collector) if span.kind == CONSUMER)
    parents = [span.parent_span_id for span in (first, retry, follow_up)]
    assert parents == [bytes.fromhex(PRODUCER), first.span_id, retry.span_id]
    assert first.name == f"process {rig.queue}"
    assert attributes(first).items() >= {
        ("messaging.system", "rabbitmq"),
        ("messaging.operation.type", "process"),
        ("messaging.destination.name", rig.queue),
        ("messaging.message.id", "m-1"),
        ("error.type", "retried"),
    }
    assert attributes(retry)["leasehold.outcome"] == "done"

    wait, handler = [s for s in spans(collector) if s.parent_span_id == first.span_id][:2]
    assert (wait.name, handler.name) == ("lock wait", "handler")
    told = rig.handler.started()[0].job["traceparent"]
    assert told == f"00-{TRACE}-{handler.span_id.hex()}-01"
    assert daemon.wait_log("the attempt failed")["trace_id"] == TRACE


def test_the_standard_variables_name_the_service_and_add_headers(rig: Rig, collector):
    env = tracing(
        collector,
        OTEL_SERVICE_NAME="bank",
        OTEL_EXPORTER_OTLP_HEADERS="x-key=1",
        OTEL_BSP_SCHEDULE_DELAY="50",
    )
    rig.start(env=env)
    rig.publish({})

    wait_for("a span", lambda: spans(collector))
    assert attributes(exported(collector)[0].resource)["service.name"] == "bank"
    assert collector.requests[0].headers["x-key"] == "1"


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_with_traces_off_the_handler_still_gets_the_producers(rig: Rig, collector, off):
    daemon = rig.start(env=tracing(collector, **off))
    rig.publish({}, headers={"traceparent": TRACEPARENT})
    daemon.wait_settled("done")

    assert (daemon.stop(), collector.requests) == (0, [])
    assert rig.handler.started()[0].job["traceparent"] == TRACEPARENT


def test_a_collector_that_never_answers_holds_up_neither_jobs_nor_the_exit(rig: Rig):
    silent = rig.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
        "OTEL_BSP_MAX_QUEUE_SIZE": "16",
    }
    daemon = rig.start(env=env)

    rig.amqp.publish_all(rig.queue, [{}] * 200)
    daemon.wait_settled("done", 200)
    told = time.monotonic()
    assert daemon.stop() == 0
    assert time.monotonic() - told < 5
