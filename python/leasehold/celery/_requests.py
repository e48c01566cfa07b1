"""From a job to what Celery makes of its message."""

from typing import Any

from celery.exceptions import InvalidTaskError
from celery.utils.imports import symbol_by_name
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.message import Message
from kombu.serialization import prepare_accept_content, registry
from kombu.utils import json as kombu_json

from leasehold._job import Job, document_of, mentions

JSON = "application/json"
_NO_TIME_LIMITS = ([None, None], None)


class UnknownTaskError(Exception):
    def __init__(self, name: str, id: str) -> None:
        super().__init__(f"the app has no task named {name!r}")
        self.name, self.id = name, id


# What reading a message that is no task of this app raises.
UNREADABLE = (ContentDisallowed, DecodeError, InvalidTaskError, UnknownTaskError)


class Requests:
    def __init__(self, app: Any, hostname: str) -> None:
        self._app, self._hostname = app, hostname
        self._accept = prepare_accept_content(app.conf.accept_content)
        self._utc = app.uses_utc_timezone()
        is_accepted = self._accept is None or JSON in self._accept
        self._reads_json_as_we_do = is_accepted and registry._decoders[JSON] is kombu_json.loads

    def message(self, job: Job) -> Any:
        properties = job.properties
        return Message(
            job.body,
            content_type=properties.get("content_type", JSON),
            content_encoding=properties.get("content_encoding"),
            delivery_info=_delivery_info(document_of(job)),
            properties=properties | {"application_headers": job.headers},
            headers=job.headers,
            accept=self._accept,
        )

    def message_without_body(self, job: Job) -> Any:
        """Enough of a message whose body cannot be read to store its task's result."""
        headers = {name: value for name, value in job.headers.items() if name != "compression"}
        return Message(
            "[[], {}, {}]", content_type=JSON, properties=job.properties, headers=headers
        )

    def request(self, message: Any, events: Any = None) -> Any:
        """Celery's `Request`, or the task's own kind of it, which sends its events to `events`."""
        if message.errors:
            raise DecodeError(message.errors[0][1])
        body, headers, utc = message.payload, message.headers, self._utc
        try:
            if isinstance(body, dict):
                convert = hybrid_to_proto2 if "args" in body else proto1_to_proto2
                body, headers, _, utc = convert(message, body)
            if (task := self._app.tasks.get(headers["task"])) is None:
                raise UnknownTaskError(headers["task"], headers["id"])
            request = symbol_by_name(task.Request)(
                message,
                app=self._app,
                hostname=self._hostname,
                eventer=events,
                task=task,
                body=body,
                headers=headers,
                decoded=True,
                utc=utc,
            )
            request.request_dict.update(body[2] or {}, is_eager=False)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidTaskError(f"it is not a task: {error!r}") from error
        return request

    def plain_request_dict(self, job: Job) -> dict[str, Any] | None:
        """The `request_dict` of a message that needs nothing else of a request.

        That is most messages, and for a short task a request costs as much as the run.
        """
        # Each of the job's properties would cost a call.
        document = document_of(job)
        headers, properties = document["headers"], document["properties"]
        if (
            not self._reads_json_as_we_do
            or properties.get("content_type") != JSON
            or "id" not in headers
            or headers.get("eta")
            or headers.get("expires")
            or headers.get("timelimit") not in _NO_TIME_LIMITS
            or "body_base64" in document
            or mentions(job, '"__type__"')
        ):
            return None
        try:
            args, kwargs, embed = document["payload"]
        except (TypeError, ValueError):
            return None
        if not (type(args) is list and type(kwargs) is dict and type(embed) is dict):
            return None
        return {
            **headers,
            "properties": properties | {"application_headers": headers},
            "reply_to": properties.get("reply_to"),
            "correlation_id": properties.get("correlation_id"),
            "hostname": self._hostname,
            "delivery_info": _delivery_info(document),
            "args": args,
            "kwargs": kwargs,
            **embed,
            "is_eager": False,
        }


def _delivery_info(document: dict[str, Any]) -> dict[str, Any]:
    # A retry is sent by this, and should come back to the same queue.
    return {
        "exchange": "",
        "routing_key": document["queue"],
        "priority": document["properties"].get("priority"),
        "redelivered": document["attempt"] > 1 or "deferred" in document,
    }
