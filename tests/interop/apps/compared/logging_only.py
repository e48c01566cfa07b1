"""Says whether the worker has set up logging, and ends it before it looks for a broker."""

import logging
import sys

from compared.witness import record

record("logging", handlers=len(logging.getLogger().handlers))
sys.exit()
