"""Writes what an app can see of its worker to `events.notes`, as one JSON object on each line."""

import json
import logging
import os
import threading
from contextvars import ContextVar

import dramatiq

HOOKS = [name for name in vars(dramatiq.Middleware) if name.startswith(("before_", "after_"))]
# Each of these is the last that middleware hears of one delivery of a message.
LAST_HOOKS = ("after_ack", "after_nack", "before_delay_message")
# Dramatiq draws each back-off at random, so only its size can be compared.
LONG_DELAY = 150

# An async actor inherits these from the thread that waits for it.
steps = ContextVar("steps of the delivery", default=None)
probe = ContextVar("probe of the delivery", default=None)


def record(kind, **fields):
    line = json.dumps({"kind": kind, "pid": os.getpid(), **fields})
    # One write keeps the lines of several threads apart.
    with open("events.notes", "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def step(text):
    """Adds to the story of the message that this thread has."""
    if steps.get() is None:
        steps.set([])
    # The names of the queues begin with something that differs for each worker.
    steps.get().append(text.replace(os.environ["APP_QUEUE"].removesuffix("work"), ""))


class Witness(dramatiq.Middleware):
    """Has every hook that Dramatiq knows. It precedes those that Dramatiq ships."""

    worker = None

    def hear(self, hook, subject=None, *details, **outcome):
        if isinstance(subject, dramatiq.Message | dramatiq.MessageProxy):
            self.hear_of_message(hook, subject, *details, **outcome)
            return
        facts = {"is_main_thread": threading.current_thread() is threading.main_thread()}
        if isinstance(subject, dramatiq.Worker):
            Witness.worker = subject
            facts["threads"] = len(subject.workers)
        elif isinstance(subject, threading.Thread):
            facts["is_that_thread"] = subject is threading.current_thread()
        record("hook", hook=hook, facts=facts)

    def hear_of_message(self, hook, message, delay=None, **outcome):
        facts = [f"{name}={type(value).__name__}" for name, value in outcome.items()]
        if hook == "before_process_message":
            probe.set(message.options["probe"])
        elif hook == "before_enqueue":
            record("sent", probe=message.options.setdefault("probe", probe.get()))
        if delay is not None:
            facts.append("long delay" if delay >= LONG_DELAY else "short delay")
        options = ",".join(sorted(message.options))
        step(" ".join([hook, message.queue_name, str(message.actor_name), options, *facts]))
        if hook in LAST_HOOKS:
            record("story", probe=message.options["probe"], last=hook, steps=steps.get())
            steps.set(None)


def _hook(name):
    return lambda self, _broker, *arguments, **named: self.hear(name, *arguments, **named)


for _name in HOOKS:
    setattr(Witness, _name, _hook(_name))


class LogWitness(logging.Handler):
    def emit(self, entry):
        record("log", text=f"{entry.levelname} {entry.msg}")
