"""A Django project that knows nothing of leasehold."""

import os

SECRET_KEY = "test"
INSTALLED_APPS = ["stock"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
TIME_ZONE = "Asia/Kolkata"

CELERY_BROKER_URL = os.environ["APP_BROKER"]
CELERY_BROKER_TRANSPORT_OPTIONS = {"max_retries": 5}
CELERY_RESULT_BACKEND = os.environ["APP_REDIS"]
CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS = {"global_keyprefix": os.environ["APP_PREFIX"]}
CELERY_TASK_DEFAULT_QUEUE = os.environ["APP_QUEUE"]
CELERY_TIMEZONE = TIME_ZONE
CELERY_WORKER_CONCURRENCY = 3
CELERY_BEAT_SCHEDULE = {
    "audit": {"task": "stock.tasks.open_account", "schedule": 0.2, "args": ["from beat"]}
}
