"""Celery's own integration suite, run with Celery's worker and with leasehold in its place."""
