"""A task's return value as it is stored with its commit, for a process that dies just after."""

import base64
import json
from typing import Any

from celery.exceptions import TaskError
from kombu.exceptions import EncodeError
from kombu.serialization import dumps
from kombu.utils import json as kombu_json
from kombu.utils.encoding import ensure_bytes

from leasehold._job import Job

# A stored value with this key is not the task's own JSON.
_KIND = "leasehold.celery"
IGNORED = {_KIND: "ignored"}
_TOO_LARGE_OR_UNWRITABLE = {_KIND: "left out"}
# This is well below the default of `bounds.reply`, past which the commit would fail.
_MAX_BYTES = 4 << 20


def has_own_id(job: Job, request: Any) -> bool:
    """Whether the job's `id` template uses the task's id, so that no other task is the same job."""
    return request.id in job.id


def stored_form(job: Job, request: Any, result: object) -> object:
    given = request.request_dict
    is_followed = given.get("chain") or given.get("callbacks") or given.get("chord")
    ignores = (
        request.task.ignore_result if given.get("ignore_result") is None else given["ignore_result"]
    )
    stored = _encode(request.task, result) if is_followed or not ignores else None
    return (
        stored if has_own_id(job, request) else {_KIND: "of", "task": request.id, "result": stored}
    )


def is_of_another_task(request: Any, stored: Any) -> bool:
    return _kind_of(stored) == "of" and stored["task"] != request.id


def _kind_of(stored: Any) -> object:
    return stored.get(_KIND) if isinstance(stored, dict) else None


def _encode(task: Any, result: object) -> object:
    serializer = task.backend.serializer
    try:
        encoded = ensure_bytes(dumps(result, serializer)[2])
    except EncodeError:
        return _TOO_LARGE_OR_UNWRITABLE
    if len(encoded) > _MAX_BYTES:
        return _TOO_LARGE_OR_UNWRITABLE
    # Python writes NaN and Infinity, which are not JSON.
    if serializer == "json" and b"NaN" not in encoded and b"Infinity" not in encoded:
        return json.loads(encoded)
    return {_KIND: "encoded", "base64": base64.b64encode(encoded).decode()}


def read(task: Any, stored: Any) -> object:
    if _kind_of(stored) == "of":
        stored = stored["result"]
    if stored == _TOO_LARGE_OR_UNWRITABLE:
        raise TaskError(
            "the task has committed, but its process ended before it stored its result, which was "
            "too large or could not be serialized to be kept with the commit"
        )
    if _kind_of(stored) == "encoded":
        return task.backend.decode(base64.b64decode(stored["base64"]))
    return kombu_json.loads(json.dumps(stored))
