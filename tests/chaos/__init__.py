"""The chaos run and the soak: `scripts/chaos` and `scripts/soak`. See docs/failures.md."""
