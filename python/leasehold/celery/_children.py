"""The handler's children, as a separate monitor's Celery worker sees them."""

import json
import os
import queue
import time
from typing import Any

from celery.concurrency.base import BasePool
from celery.worker import state

from leasehold._channel import Channel
from leasehold._job import Job
from leasehold.celery._requests import UNREADABLE, Requests

# The daemon answers at once, unless it is ending.
_PATIENCE = 2.0


class ChildrenPool(BasePool):  # type: ignore[misc]
    """Stands in for Celery's pool. It runs nothing, and asks the daemon what the children run."""

    def connect(self, channel: Channel, has_shared_pool: bool) -> None:
        self._channel, self.has_shared_pool = channel, has_shared_pool
        self._listings: queue.Queue[dict[str, Any]] = queue.Queue()
        # Celery's request of each job that a child has, by the job's `seq`.
        self._requests: dict[int, Any] = {}
        self._pids: list[int] = []

    def take_listing(self, listing: dict[str, Any]) -> None:
        self._listings.put(listing)

    def update_state(self, requests: Requests) -> None:
        """Brings the lists up to date that Celery's commands and heartbeats read."""
        if (listing := self._ask_daemon()) is None:
            return
        known, self._requests, self._pids = self._requests, {}, listing["children"]
        for request in known.values():
            state.task_ready(request)
        busy_pids = set()
        for job in listing["jobs"]:
            if (request := known.get(job["seq"]) or _request_of(job, requests)) is None:
                continue
            self._requests[job["seq"]] = request
            state.task_reserved(request)
            # A process with no pool runs its oldest job, and the others wait in its stdin.
            if self.has_shared_pool or job["pid"] not in busy_pids:
                busy_pids.add(job["pid"])
                request.worker_pid, request.acknowledged = job["pid"], not request.task.acks_late
                request.time_start = request.time_start or time.time() - job["age_ms"] / 1000
                state.active_requests.add(request)
        state.total_count.clear()
        state.total_count.update(listing["calls"])
        state.all_total_count[0] = sum(listing["calls"].values())

    def _ask_daemon(self) -> dict[str, Any] | None:
        # An answer that came too late must not be taken for this one.
        while not self._listings.empty():
            self._listings.get()
        self._channel.command("list_running", {"known": list(self._requests)})
        try:
            return self._listings.get(timeout=_PATIENCE)
        except queue.Empty:
            return None

    def terminate_job(self, pid: int, signal: int) -> None:
        os.kill(pid, signal)

    def _get_info(self) -> dict[str, Any]:
        limits = self.options["soft_timeout"] or 0, self.options["timeout"] or 0
        return {
            **super()._get_info(),
            "processes": self._pids,
            "max-tasks-per-child": self.options["maxtasksperchild"] or "N/A",
            "put-guarded-by-semaphore": False,
            "timeouts": limits,
            "writes": "N/A",
        }


def _request_of(listed: dict[str, Any], requests: Requests) -> Any:
    if listed["document"] is None:
        return None
    try:
        return requests.request(
            requests.message(Job(json.dumps(listed["document"], separators=(",", ":"))))
        )
    except UNREADABLE:
        return None
