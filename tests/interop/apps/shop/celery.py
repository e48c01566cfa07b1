from celery.exceptions import Ignore
from django.db import transaction
from tasks import app

from shop import charges


@app.task(name="charge", autoretry_for=[Exception], default_retry_delay=0.01)
def charge(how):
    getattr(charges, how)()
    return "charged"


@app.task(name="plain", bind=True)
def plain(self, how):
    if how == "ignores":
        charges.sql(charges.CHARGE)
        raise Ignore
    if how == "retries_without_raising":
        charges.sql(charges.CHARGE)
        if charges.is_first_run():
            self.retry(countdown=0, throw=False)
        return "charged"
    # A task that is called as a function is part of its caller's transaction.
    return charge(how) if how == "unchanged" else getattr(charges, how)() or "charged"


def charge_times(self, times):
    charges.sql(charges.CHARGE)
    return self.replace(self.s(times - 1)) if times > 1 else "charged"


app.task(name="repeat", bind=True)(charge_times)
app.task(name="repeat_under_one_id", bind=True)(charge_times)


@app.task(name="exempt")
@transaction.non_atomic_requests(using="bank")
def exempt():
    charges.sql(charges.CHARGE)
    charges.note_committed_balance()
