"""Builds the app from the settings that the test has left in the working directory."""

import pickle
from pathlib import Path

from celery import Celery

from celery_comparison.app import extensions

app = Celery("compared", include=["celery_comparison.app.endings", "celery_comparison.app.tasks"])
app.conf.update(pickle.loads(Path("settings.pickle").read_bytes()))

for name in app.conf.get("extensions", ()):
    getattr(extensions, name)(app)
