"""A Django view that places an order, and sends a Celery task or a Dramatiq message for it.

web.py WHAT OUTCOME DATABASE    makes one request, and prints the id of what it has sent
"""

import sys

import django
from django.conf import settings
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path

import leasehold


def celery_signature(what):
    from celery import chord, group
    from tasks import add, now, shown, total

    return {
        "task": add.s(1, 2),
        "chain": add.s(1, 2) | add.s(4),
        "chord": chord(group(add.s(1, 2), add.s(3, 4)), total.s()),
        "pickled": shown.s({1}).set(serializer="pickle", compression="zlib"),
        "delayed": now.s().set(countdown=2, time_limit=30),
    }[what]


@transaction.atomic
def place_order(request, what):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO orders VALUES (%s)", [what])
    if what == "actor":
        from actors import add, record

        pipeline = add.message(1, 2) | record.message()
        id = leasehold.enqueue(connection, pipeline, delay=0.2).message_id
    else:
        id = leasehold.enqueue(connection, celery_signature(what)).id
    if request.GET["outcome"] == "fails":
        transaction.set_rollback(True)
    return HttpResponse(id)


urlpatterns = [path("<what>", place_order)]
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
    SECRET_KEY="test",
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": sys.argv[3]}},
)
django.setup()
print(Client().post(f"/{sys.argv[1]}?outcome={sys.argv[2]}").content.decode())
