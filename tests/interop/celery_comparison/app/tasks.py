"""Tasks that tell what they see of their message and their process."""

import logging
import os
import sys
import threading
import time

import billiard
from celery.app.task import Context
from celery.utils.log import get_task_logger

from celery_comparison.app.main import app
from celery_comparison.app.notes import count, note, wait_until


def shown(value):
    """Keeps the types that JSON would lose, such as tuples and dates."""
    if isinstance(value, dict) and value:
        return {str(key): shown(each) for key, each in value.items()}
    return repr(value)


@app.task(name="describes", bind=True)
def describes(self, *args, **kwargs):
    request = self.request
    names = {name for name in (*vars(Context), *vars(request)) if not name.startswith("_")}
    fields = {name: getattr(request, name) for name in names}
    fields = {name: value for name, value in fields.items() if not callable(value)}
    fields["called with"] = args, kwargs
    note("request", "fields", request.id, fields=shown(fields), at=time.time())


@app.task(name="sends", bind=True)
def sends(self, **options):
    describes.apply_async(task_id=f"{self.request.id} child", **options)


@app.task(name="is_replaced", bind=True)
def is_replaced(self):
    return self.replace(describes.s())


@app.task(name="meets", bind=True)
def meets(self, group, size):
    """Returns once `size` of these tasks are running at the same time."""
    note("meeting", "arrived", group)
    wait_until(lambda: count("meeting", "arrived", group) >= size)
    return process()


@app.task(name="process")
def process():
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    return {
        "pid": os.getpid(),
        "index": getattr(billiard.current_process(), "index", None),
        "main thread": threading.current_thread() is threading.main_thread(),
        "patched by gevent": bool(gevent and gevent.is_module_patched("socket")),
        "patched by eventlet": bool(eventlet and eventlet.is_monkey_patched("socket")),
    }


@app.task(name="attribute", bind=True)
def attribute(self, name):
    return getattr(self, name, None)


@app.task(name="now")
def now():
    return time.time()


@app.task(name="limited", rate_limit="1/h")
def limited():
    return "ran"


@app.task(name="logs")
def logs():
    get_task_logger("compared").warning("from the task's logger")
    get_task_logger("compared").info("at the level INFO")
    logging.getLogger("compared.other").warning("from another logger")
    print("from print", flush=True)
