"""A Celery task whose job has a database."""

import os

import psycopg
from tasks import app, note

import leasehold


@app.task(bind=True, max_retries=2)
def book(self, failures, then=None):
    note("tries", self.request.retries)
    if self.request.retries < failures:
        raise self.retry(args=then, countdown=0.1)
    with psycopg.connect(os.environ["APP_DATABASE"]) as db:
        leasehold.current().commit(db)
    return "booked"
