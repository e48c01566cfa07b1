"""Functions for the worker to run in processes of their own."""

import signal

from compared.witness import record


def of_middleware():
    record("fork", name="of_middleware")
    signal.pause()


def of_the_command():
    record("fork", name="of_the_command")
