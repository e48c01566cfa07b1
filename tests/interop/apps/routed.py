"""A Celery app that routes by exchange and routing key, and names no queue."""

from kombu import Exchange, Queue
from tasks import QUEUE, app

MAIL = f"{QUEUE}-mail"
app.conf.task_queues = [Queue(QUEUE), Queue(MAIL, Exchange(MAIL, "topic"), "mail.#")]
app.conf.task_routes = {"routed.by_route": {"exchange": MAIL, "routing_key": "mail.eu.bulk"}}


@app.task
def by_route():
    pass


@app.task(exchange=MAIL, routing_key="mail")
def by_option():
    pass


@app.task(time_limit=365 * 24 * 3600)
def endless():
    pass
