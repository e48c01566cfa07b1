"""A Celery task that retries, for an ordered queue."""

from tasks import app, note


@app.task(bind=True, max_retries=2)
def step(self, name, failures):
    note("tries", f"{name} {self.request.retries}")
    if self.request.retries < failures:
        raise self.retry(countdown=0.2)
