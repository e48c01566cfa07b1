"""The probes, by subject. `running.py` says what a probe is."""
