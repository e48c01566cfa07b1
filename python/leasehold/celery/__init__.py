"""`python -m leasehold.celery APP` runs the tasks of a Celery app as a `process` handler.

Celery's worker has a main process and a pool. Here the handler's children are the pool, and run
each job through Celery's own tracer (`_runner`). The handler's monitor is the main process: a real
Celery worker that consumes no tasks (`_monitor`). `_worker` starts a process as either, or as both.
"""
