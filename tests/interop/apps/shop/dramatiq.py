import django
from actors import actor

from shop import charges

django.setup()


@actor
def charge(how):
    getattr(charges, how)()
    return "charged"
