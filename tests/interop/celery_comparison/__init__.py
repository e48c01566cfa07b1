"""Runs the same probes under `celery worker` and under leasehold, and compares what a user sees.

app/            The Celery app that both run. It writes a note of all that happens in it.
probes/         What to do to a worker, and what to look at.
scenarios.py    Which workers are started, with which settings, and for which probes.
differences.py  Where leasehold is meant to differ, and the row of the manual that says so.
"""
