"""A job that only waits, as a coroutine under the Python package."""

import asyncio
import os
from typing import Any

import leasehold
from benches.probe import Probe

starts, ends = Probe(os.environ["BENCH_PROBE"]), Probe(os.environ["BENCH_ENDS"])


async def work(payload: dict[str, Any]) -> None:
    starts.mark(payload["n"])
    await asyncio.sleep(payload["ms"] / 1000)
    ends.mark(payload["n"])


leasehold.serve(work)
