"""The Python contenders. Each is started by `benches.contenders`, and set up by BENCH_…."""
