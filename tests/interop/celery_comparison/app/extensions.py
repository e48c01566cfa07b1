"""What an app may add to its worker. The setting `extensions` names those to use."""

import logging
import time

from celery import bootsteps, signals
from celery.utils import timer2
from celery.utils.dispatch import Signal

from celery_comparison.app.notes import note

SIGNALS = {name: it for name, it in vars(signals).items() if isinstance(it, Signal)}


class Agent:
    """For the setting `worker_agent`."""

    def __init__(self, connection):
        pass

    def start(self):
        note("agent", "start")

    def stop(self):
        pass


class Timer(timer2.Timer):
    """For the setting `worker_timer`."""

    def __init__(self, **options):
        note("timer", f"made with a precision of {options.get('max_interval')}")
        super().__init__(**options)


def receivers(app):
    """Listens to all signals but `setup_logging`, whose receiver would silence two others."""
    for name, signal in SIGNALS.items():
        if name != "setup_logging":
            signal.connect(_note_signal, weak=False)


def slow_shutdown(app):
    """Put this before `receivers`, which then show whether a process was given the time."""
    for signal in (signals.worker_shutdown, signals.worker_process_shutdown):
        signal.connect(lambda **_: time.sleep(1.5), weak=False)


def own_logging(app):
    signals.setup_logging.connect(_note_signal, weak=False)


def _note_signal(signal, sender, **keywords):
    kinds = type(sender).__mro__
    kind = next(it for it in kinds if it.__module__.startswith(("celery.", "builtins")))
    task_id = _task_id(sender, keywords)
    note("signal", signal.name, task_id, sender=kind.__name__, keywords=sorted(keywords))


def _task_id(sender, keywords):
    if request := keywords.get("request") or getattr(sender, "request", None):
        return keywords.get("task_id") or request.id
    headers = keywords.get("headers") or getattr(keywords.get("message"), "headers", None)
    return keywords.get("task_id") or (headers or {}).get("id")


def root_handler(app):
    class Handler(logging.Handler):
        def emit(self, record):
            note("root handler", record.getMessage())

    logging.getLogger().addHandler(Handler())


def steps(app):
    class Noted(bootsteps.StartStopStep):
        def start(self, parent):
            note(self.kind, "start")

        def stop(self, parent):
            note(self.kind, "stop")

    class WorkerStep(Noted):
        kind = "worker bootstep"
        requires = ("celery.worker.components:Pool",)

    class ConsumerStep(Noted):
        kind = "consumer bootstep"
        requires = ("celery.worker.consumer.tasks:Tasks",)

    app.steps["worker"].add(WorkerStep)
    app.steps["consumer"].add(ConsumerStep)


def sentry(app):
    """Starts Sentry with a transport that writes notes, and uses no network."""
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration

    class Transport(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                error = event["exception"]["values"][-1]
                note(
                    "sentry",
                    error["type"],
                    event.get("tags", {}).get("celery_task_id"),
                    mechanism=error["mechanism"]["type"],
                    transaction=event.get("transaction"),
                    job=event.get("extra", {}).get("celery-job"),
                )

    sentry_sdk.init(
        transport=Transport(),
        integrations=[CeleryIntegration()],
        default_integrations=False,
        auto_enabling_integrations=False,
    )
