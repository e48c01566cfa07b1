import time

from celery import shared_task
from django.db import connection

from stock.models import Account


@shared_task
def open_account(name):
    Account.objects.get_or_create(name=name)


@shared_task
def charge(account, amount):
    """Loses updates unless something keeps two runs apart."""
    row = Account.objects.get(name=account)
    time.sleep(0.01)
    row.balance -= amount
    row.save()


@shared_task
def balance(account):
    return Account.objects.get(name=account).balance


@shared_task(bind=True, default_retry_delay=0.2, max_retries=100)
def await_account(self, name):
    if not Account.objects.filter(name=name).exists():
        raise self.retry()
    return name


@shared_task
def has_connection():
    return connection.connection is not None


@shared_task(bind=True)
def transport_options(self):
    return self.app.conf.broker_transport_options
