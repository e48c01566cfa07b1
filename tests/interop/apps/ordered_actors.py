"""A Dramatiq actor that retries, for an ordered queue."""

from actors import actor, broker, note
from dramatiq.middleware import CurrentMessage

broker.add_middleware(CurrentMessage())


@actor
def step(name, failures):
    message = CurrentMessage.get_current_message()
    retries = message.options.get("retries", 0) if message else 0
    note("tries", f"{name} {retries}")
    if retries < failures:
        raise ValueError("not yet")
