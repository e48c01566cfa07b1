"""What an actor can be asked to do. A message names a deed in its first argument."""

import hashlib
import logging
import os
import pkgutil
import sys
import threading
import time

import dramatiq
from dramatiq.errors import DecodeError
from dramatiq.middleware import CurrentMessage

from compared.witness import Witness, record, step

POLL = 0.01


def returns(value=None):
    return value


def returns_a_set():
    return {1}


def shows(*args, **kwargs):
    text = ascii((args, kwargs))
    step(f"got {text[:200]} {hashlib.sha256(text.encode()).hexdigest()[:8]}")


def shows_field(name):
    step(f"{name} is {getattr(CurrentMessage.get_current_message(), name)!r}")


def shows_type_of_field(name):
    step(f"{name} is a {type(getattr(CurrentMessage.get_current_message(), name)).__name__}")


def raises(path="builtins:ValueError", **named):
    error = pkgutil.resolve_name(path)
    raise error("asked", b"", None) if error is DecodeError else error("asked", **named)


def fails_its_message():
    CurrentMessage.get_current_message().fail()


def waits_for(file):
    record("waiting", file=file)
    while not os.path.exists(file):
        time.sleep(POLL)


def writes():
    print("a line that an actor prints")
    print("a line that an actor prints to stderr", file=sys.stderr)
    logging.getLogger("app").debug("a line that an actor logs at DEBUG")
    logging.getLogger("app").info("a line that an actor logs at INFO")


def describes_its_thread():
    thread = threading.current_thread()
    return [isinstance(thread, dramatiq.worker.WorkerThread), thread in Witness.worker.workers]


def sends(delay=None):
    dramatiq.get_broker().get_actor("plain").send_with_options(args=["shows", "sent"], delay=delay)


def starts_a_group():
    plain = dramatiq.get_broker().get_actor("plain")
    group = dramatiq.group([plain.message("returns")])
    group.add_completion_callback(plain.message("shows", "the group is complete"))
    group.run()


def tells_whether_sending_is_confirmed():
    return dramatiq.get_broker().confirm_delivery


def tells_whether_a_new_queue_is_consumed(queue):
    dramatiq.get_broker().declare_queue(queue)
    return queue in Witness.worker.consumers
