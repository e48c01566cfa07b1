"""`python -m leasehold.dramatiq MODULE...` runs Dramatiq actors as a `process` handler."""
