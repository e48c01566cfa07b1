"""Time limits, which Celery's prefork pool keeps from outside a child, kept from inside it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def time_limit(
    seconds: float | None, number: signal.Signals, on_expiry: Callable[[], None]
) -> Iterator[None]:
    """Interrupts the main thread with the signal `number`, to call `on_expiry` there.

    Tasks may use SIGALRM themselves, so the timer is a thread.
    """
    if not seconds:
        yield
        return
    is_running = True

    def interrupted(*_: object) -> None:
        # A signal that comes just after the task has ended must not hit what follows.
        if is_running:
            on_expiry()

    signal.signal(number, interrupted)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), number))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        is_running = False
        timer.cancel()
        timer.join()
