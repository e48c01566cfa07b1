"""The messages that Celery sends for a task: retries, next steps, callbacks and chords' bodies.

A job is acked on its reply, so by then each of them must be in the broker, or the job must fail.
"""

from typing import Any

from celery.app.defaults import DEFAULTS

from leasehold._broker_waits import PAUSE, SEND_PATIENCE


def send_reliably(conf: Any) -> None:
    """Has each message confirmed, and waits out a broker's restart, unless the app says not to."""
    conf.broker_transport_options = {"confirm_publish": True, **conf.broker_transport_options}
    if conf.task_publish_retry_policy == DEFAULTS["task_publish_retry_policy"]:
        patient = {"max_retries": int(SEND_PATIENCE / PAUSE), "interval_max": PAUSE}
        conf.task_publish_retry_policy = conf.task_publish_retry_policy | patient


def watch_chords(backend: Any) -> list[str]:
    """Gives a list, to which the error is added when a chord's body cannot be sent.

    Celery fails a task whose other messages cannot be sent, but a chord's last task succeeds.
    """
    errors: list[str] = []
    fail_chord = backend.chord_error_from_stack

    def chord_error_from_stack(callback: Any, exc: BaseException | None = None) -> Any:
        if str(exc).startswith("Callback error"):
            errors.append(f"The task has run, but its chord's body could not be sent. {exc}")
        return fail_chord(callback, exc)

    backend.chord_error_from_stack = chord_error_from_stack
    return errors
