"""Helm reads numbers as floats. The chart must pass none on that it has changed."""

import json

import pytest
from chart import refusal, render

JOB = {"queue": "bank", "handler": {"kind": "exec", "command": ["true"]}}


def scheduled(**payload):
    schedule = {"schedule": "@daily", "job": "work", **payload}
    return {"config": {"jobs": {"work": JOB}}, "schedules": {"nightly": schedule}}


def with_env(**env):
    return {"config": {"jobs": {"work": JOB | {"handler": JOB["handler"] | {"env": env}}}}}


def payload_of(values):
    [_, cron_job, _] = render(values).pods
    return cron_job["spec"]["containers"][0]["args"][-1]


@pytest.mark.parametrize("payload", [2**53 + 1, {"orders": [None, {"id": -(10**30)}]}])
def test_a_payload_that_helm_has_rounded_is_refused(payload):
    assert "payloadJson" in refusal(scheduled(payload=payload))


def test_a_payload_of_smaller_numbers_arrives_whole():
    payload = {"id": 2**53 - 1, "rate": 0.01, "text": str(2**64), "none": None}
    assert json.loads(payload_of(scheduled(payload=payload))) == payload


def test_a_payload_given_as_text_keeps_every_digit():
    text = '{"order": 9007199254740993, "price": 1.10}'
    assert payload_of(scheduled(payloadJson=text + "\n")) == text
    assert "is not JSON" in refusal(scheduled(payloadJson=text[:-1]))
    assert "not both" in refusal(scheduled(payloadJson=text, payload=1))


@pytest.mark.parametrize("number", [3.10, 7, 2**53 + 1])
def test_a_number_in_a_handlers_env_must_be_in_quotes(number):
    assert "handler.env.PIN: Helm reads" in refusal(with_env(PIN=number))
    assert render(with_env(PIN="007")).config["jobs"]["work"]["handler"]["env"] == {"PIN": "007"}


def test_so_must_one_in_a_shared_handler_and_in_the_default_one():
    handler = JOB["handler"] | {"env": {"VERSION": 3.10}}
    shared = {"handlers": {"app": handler}, "jobs": {"work": {"queue": "bank", "handler": "app"}}}
    default = {"defaults": {"handler": handler}, "jobs": {"work": {"queue": "bank"}}}
    assert "config.handlers.app.env.VERSION" in refusal({"config": shared})
    assert "config.defaults.handler.env.VERSION" in refusal({"config": default})
