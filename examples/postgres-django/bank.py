"""Django commits each statement by itself, unless it is inside a block such as the job's."""

import os
from typing import Any

import django
from django.conf import settings
from django.db import close_old_connections, connection, models

import leasehold

POSTGRES = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": POSTGRES | {"CONN_MAX_AGE": 600}})
django.setup()


class Account(models.Model):  # type: ignore[misc]
    name = models.TextField(primary_key=True)
    balance = models.BigIntegerField()

    class Meta:
        app_label = "bank"
        db_table = "accounts"


def transfer(order: dict[str, Any]) -> None:
    close_old_connections()  # As Django does before each request.
    with leasehold.current().transaction(connection) as transaction:
        accounts = Account.objects.in_bulk([order["from"], order["to"]])
        source, target = accounts[order["from"]], accounts[order["to"]]
        if source.balance < order["amount"]:
            raise leasehold.Reject("the balance is too low")
        source.balance -= order["amount"]
        target.balance += order["amount"]
        source.save()
        target.save()
        transaction.result = source.balance


leasehold.serve(transfer)
