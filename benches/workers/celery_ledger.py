"""The app of celery_app, whose task is a transfer behind an inbox table and row locks."""

from typing import Any

from benches.workers.celery_app import app
from benches.workers.transfer import READ, database, transfer

SEEN = "INSERT INTO inbox VALUES (%s) ON CONFLICT DO NOTHING"
LOCKING_READ = f"{READ} ORDER BY name FOR UPDATE"


def work(job: dict[str, Any]) -> None:
    if database.execute(SEEN, (job["n"],)).rowcount:
        transfer(job, LOCKING_READ)
    database.commit()


app.tasks.unregister("work")
app.task(work, name="work", lazy=False)
