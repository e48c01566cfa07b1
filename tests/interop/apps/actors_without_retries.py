"""The actors, on a broker with no middleware that retries them."""

from actors import broker
from dramatiq.middleware import Retries

broker.middleware[:] = [each for each in broker.middleware if not isinstance(each, Retries)]
