import django
from actors import actor, broker
from asgiref.sync import sync_to_async
from dramatiq.middleware import AsyncIO

from shop import charges

django.setup()
broker.add_middleware(AsyncIO())


@actor
def charge(how):
    getattr(charges, how)()
    return "charged"


@actor
async def charge_async():
    await sync_to_async(charges.sql)(charges.CHARGE)
