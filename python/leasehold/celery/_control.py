"""Celery's remote control commands, where they must reach the daemon or the children."""

from collections.abc import Callable, Iterable
from functools import partial
from signal import SIGUSR1
from typing import Any

from celery import signals
from celery.platforms import signals as platform_signals
from celery.utils.functional import chunks
from celery.worker import state
from celery.worker.control import Panel, nok

from leasehold._async_functions import is_or_wraps_async
from leasehold._channel import Channel
from leasehold.celery._children import ChildrenPool
from leasehold.celery._requests import Requests
from leasehold.celery._stamps import add_revoked_stamps

_SCALE = "change the handler's processes or in_flight in leasehold's config, or scale the replicas"
# The daemon has these under its control. Each is answered with what to do instead.
_REFUSED = {
    "add_consumer": "add the queue and its jobs to leasehold's config, or use `leasehold resume`",
    "cancel_consumer": "use `leasehold pause`",
    "autoscale": _SCALE,
    "pool_grow": _SCALE,
    "pool_shrink": _SCALE,
    "pool_restart": "restart the replica",
    "rate_limit": "set the job's limit in leasehold's config",
    "shutdown": "send SIGTERM to the replica",
}
_ARGUMENTS_WITH_REVOKES = {"revoke": "task_id", "terminate": "task_id", "hello": "revoked"}
_IDS_PER_LINE = 1000


class Control:
    def __init__(self, worker: Any, channel: Channel, requests: Requests) -> None:
        self._worker, self._channel, self._requests = worker, channel, requests
        self._time_limits: dict[str, list[float | None]] = {}
        self._told_children: dict[str, Any] | None = None
        # The signal of each task that is being terminated, by the task's id.
        self._terminating: dict[str, int] = {}
        for name, command in list(Panel.data.items()):
            Panel.data[name] = partial(self._carry_out, name, command)
        signals.heartbeat_sent.connect(self._update_state)

    def pass_on_revokes(self) -> None:
        """Tells the daemon of those that the worker has learnt from other workers, or its file."""
        self._cancel(list(state.revoked), stop_running=False)

    def take_over_note(self, note: dict[str, Any]) -> None:
        """A monitor that replaces another keeps what that one had told the children."""
        add_revoked_stamps(note["revoked_stamps"])
        for name, limits in note["time_limits"].items():
            self._time_limits.setdefault(name, limits)
        self.tell_children()

    def take_terminating_signal(self, task_id: str) -> int | None:
        return self._terminating.pop(task_id, None)

    def _carry_out(self, name: str, command: Callable[..., Any], node: Any, **given: Any) -> Any:
        if name in _REFUSED:
            return nok(f"leasehold runs this worker: {_REFUSED[name]}")
        if argument := _ARGUMENTS_WITH_REVOKES.get(name):
            # The daemon hears first, as Celery's own command waits for the result backend.
            ids = given.get(argument) or []
            self._cancel([ids] if isinstance(ids, str) else ids, stop_running=False)
        # A task may be sent just after its stamp is revoked, so that command must not wait.
        if name != "revoke_by_stamped_headers" or given.get("terminate"):
            self._update_state()
        for request in list(state.requests.values()):
            request.terminate = partial(self._terminate, request)
        answer = command(node, **given)
        if name == "time_limit" and (task := node.app.tasks.get(given.get("task_name"))):
            self._time_limits[task.name] = [task.time_limit, task.soft_time_limit]
        self.tell_children()
        return answer

    def _update_state(self, **_: object) -> None:
        # The daemon no longer answers a monitor that it is ending.
        if isinstance(self._worker.pool, ChildrenPool) and state.should_stop is None:
            self._worker.pool.update_state(self._requests)

    def _terminate(self, request: Any, pool: Any, signal: str | int | None = None) -> None:
        """Stops a task. It is announced as revoked once the daemon has ended its job."""
        number = platform_signals.signum(signal or "TERM")
        is_in_child = isinstance(pool, ChildrenPool)
        is_soft_limit = is_in_child and not pool.has_shared_pool and number == SIGUSR1
        daemon_stops_it = is_in_child or is_or_wraps_async(request.task.run)
        if is_soft_limit or not (daemon_stops_it or pool.is_green):
            # Celery raises the soft time limit in the task, and does nothing to a thread.
            request.eventer = self._worker.consumer.event_dispatcher
            type(request).terminate(request, pool, signal)
            return
        self._terminating[request.id] = number
        self._cancel([request.id], stop_running=daemon_stops_it)
        if not daemon_stops_it:
            pool.terminate_job(request.worker_pid, number)

    def _cancel(self, task_ids: Iterable[object], *, stop_running: bool) -> None:
        for some in chunks(map(str, task_ids), _IDS_PER_LINE):
            self._channel.command("cancel", {"task_ids": some, "stop_running": stop_running})

    def sends_task_events(self) -> bool:
        dispatcher = self._worker.consumer.event_dispatcher
        # The worker has no dispatcher while it connects again.
        if dispatcher is None:
            return bool(self._told_children and self._told_children["sends_events"])
        # A dispatcher with no groups sends the events of all.
        return bool(dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))

    def tell_children(self) -> None:
        note = {
            "sends_events": self.sends_task_events(),
            "revoked_stamps": dict(state.revoked_stamps),
            "time_limits": dict(self._time_limits),
        }
        if note != self._told_children:
            self._told_children = note
            self._channel.command("to_children", note)
