"""The messages that Celery sends for a task: retries, next steps, callbacks and chords' bodies.

A job is acked on its reply, so by then each of them must be in the broker, or the job must fail.
"""

from contextvars import ContextVar
from typing import Any

from celery.app.defaults import DEFAULTS

from leasehold._broker_waits import PAUSE, SEND_PATIENCE
from leasehold.celery._settings import override

_chord_error: ContextVar[str | None] = ContextVar("error of a chord", default=None)


def send_reliably(conf: Any) -> None:
    """Has each message confirmed, and waits out a broker's restart, unless the app says not to."""
    options = {"confirm_publish": True, **conf.broker_transport_options}
    override(conf, "broker_transport_options", options)
    if conf.task_publish_retry_policy == DEFAULTS["task_publish_retry_policy"]:
        patient = {"max_retries": int(SEND_PATIENCE / PAUSE), "interval_max": PAUSE}
        override(conf, "task_publish_retry_policy", conf.task_publish_retry_policy | patient)


def watch_chords(backend: Any) -> None:
    """Notes the error when a chord's body cannot be sent.

    Celery fails a task whose other messages cannot be sent, but a chord's last task succeeds.
    """
    # Each thread may have a backend of its own, so it is their class that is changed.
    fail_chord = type(backend).chord_error_from_stack

    def chord_error_from_stack(self: Any, callback: Any, exc: BaseException | None = None) -> Any:
        if str(exc).startswith("Callback error"):
            _chord_error.set(f"The task has run, but its chord's body could not be sent. {exc}")
        return fail_chord(self, callback, exc)

    type(backend).chord_error_from_stack = chord_error_from_stack


def take_chord_error() -> str | None:
    if error := _chord_error.get():
        _chord_error.set(None)
    return error
