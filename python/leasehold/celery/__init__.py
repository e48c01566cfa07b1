"""`python -m leasehold.celery APP` runs the tasks of a Celery app as a `process` handler."""

import os
from importlib import import_module
from importlib.util import find_spec

# Celery has a faster kind of stack for the running task, which it chooses as it is imported. It
# differs from the usual kind only in that the greenlets of a thread share it, which matters where
# gevent or eventlet runs tasks in them.
if "USE_FAST_LOCALS" not in os.environ and not any(map(find_spec, ("gevent", "eventlet"))):
    os.environ["USE_FAST_LOCALS"] = "yes"
    try:
        import_module("celery.utils.threads")
    finally:
        del os.environ["USE_FAST_LOCALS"]
