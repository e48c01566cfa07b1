"""The Dramatiq apps of tests/interop/dramatiq_comparison. They run under either worker."""
