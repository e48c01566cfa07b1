"""Plain functions, for `leasehold.serve`."""

import asyncio
import threading
from datetime import timedelta

import leasehold

together = threading.Barrier(3)


def visit(payload):
    job = leasehold.current()
    job.state["visits"]["count"] += 1
    del job.state["stale"]
    job.enqueue("meet", {"page": payload["page"]}, delay=timedelta(minutes=5))
    print("visiting", end="")
    return {"keys": job.keys.read, "fence": job.fence is not None, "body": job.body.decode()}


def log_in(payload):
    job = leasehold.current()
    job.state["session"] = job.state["account"] = payload
    job.expire("session", timedelta(minutes=30))
    job.expire("account", "never")
    job.expire("cart", 7200)
    job.state["other"] = 1


async def later(payload):
    await asyncio.sleep(0)
    return leasehold.current().name


def meet(payload):
    together.wait(30)
    return leasehold.current().payload


def end(payload):
    if payload == "not JSON":
        return {float("nan")}
    raise {
        "retry": leasehold.Retry("busy", after="1m"),
        "reject": leasehold.Reject("no such file: \udcff"),
        "defer": leasehold.Defer(timedelta(seconds=30)),
        "unavailable": leasehold.Unavailable("the bank is down"),
        "bug": ZeroDivisionError("oops"),
    }[payload]


def tally(payloads):
    batch, results = leasehold.current(), []
    for job, payload in zip(batch.jobs, payloads, strict=True):
        job.enqueue("meet", payload["n"])
        if payload["n"] < 0:
            results.append(leasehold.Defer(30) if payload["n"] == -1 else ValueError("negative"))
        else:
            job.state["sum"] += payload["n"]
            results.append(job.body.decode())
    return results


leasehold.serve(visit, log_in, later, meet, tally, {"ends-badly": end}, threads=3)
