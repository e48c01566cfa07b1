"""The app that the suite's fixtures build for Celery's worker, as a module that we can name."""

import logging
import os

from celery.contrib.testing.app import TestApp
from t.integration.tasks import ClassBasedAutoRetryTask

from celery_suite import logs

app = TestApp(
    enable_logging=True,
    config={
        "broker_url": os.environ["TEST_BROKER"],
        "result_backend": os.environ["TEST_BACKEND"],
        "result_extended": True,
        # As the suite's own worker has. One task keeps a count in its process.
        "worker_concurrency": 1,
        "task_create_missing_queues": False,
    },
)
app.register_task(ClassBasedAutoRetryTask)
logging.getLogger("celery").addHandler(logs.Forwarder(os.environ[logs.VARIABLE]))
logging.getLogger("celery").setLevel(os.environ["WORKER_LOGLEVEL"])
