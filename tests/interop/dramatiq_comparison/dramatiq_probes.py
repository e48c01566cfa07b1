"""The messages that both workers get at once, for the app `compared.full_actors`."""

from dataclasses import dataclass, field

import dramatiq_lists

ABSENT = object()
# The totals of Prometheus and Sentry leave this actor out, as only Dramatiq runs all its messages.
UNCOUNTED = "uncounted"


@dataclass
class Probe:
    """`sign` must be in what Dramatiq's worker shows, which proves that the probe has worked."""

    sign: str
    args: list
    actor: str = "plain"
    options: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    copies: int = 1

    def message(self, name, queue):
        fields = {
            "queue_name": queue,
            "actor_name": self.actor,
            "args": self.args,
            "kwargs": {},
            "options": {"probe": name, **self.options},
            "message_id": name,
            # This is long ago, for the sake of `max_age`.
            "message_timestamp": 1_000_000,
            **self.fields,
        }
        return {key: value for key, value in fields.items() if value is not ABSENT}


RETURNS, RAISES, NEVER_ENDS = ["returns", 7], ["raises"], ["waits_for", "nothing"]
NACK, RAN = "after_nack", "'result': 7"


def _endings():
    builtins = ["ValueError", "SystemExit", "KeyboardInterrupt", "GeneratorExit", "MemoryError"]
    for path in [*dramatiq_lists.ERRORS, *(f"builtins:{name}" for name in builtins)]:
        name = path.partition(":")[2]
        sign = "after_skip_message" if name == "SkipMessage" else f"exception={name}"
        yield f"raises {name}", Probe(sign, ["raises", path])
    retry = ["raises", "dramatiq:Retry"]
    yield from {
        "returns a value": Probe(RAN, RETURNS),
        "returns nothing": Probe("result=NoneType", ["returns"]),
        "returns what cannot be stored": Probe("result=set", ["returns_a_set"]),
        "asks for a later retry": Probe("long delay", retry, fields={"kwargs": {"delay": 200}}),
        "fails its own message": Probe(NACK, ["fails_its_message"]),
        "gets the wrong arguments": Probe("TypeError", ["returns", 1, 2]),
        "is unknown": Probe(NACK, RETURNS, "unknown"),
        "is skipped": Probe("after_skip", RETURNS, options={"meddle": "skip"}),
        "is failed": Probe(NACK, RETURNS, options={"meddle": "fail"}),
        "is failed and skipped": Probe(NACK, RETURNS, options={"meddle": "fail skip"}),
        "is refused": Probe("MiddlewareError", RETURNS, options={"meddle": "refuse"}),
        "has a broken hook": Probe(RAN, RETURNS, options={"meddle": "raise"}),
    }.items()


def _actors():
    limit = {"time_limit": 500, "max_retries": 0}
    return {
        "async actor returns": Probe(RAN, RETURNS, "coroutine"),
        "async actor raises": Probe("ValueError", RAISES, "coroutine"),
        "async actor sends": Probe("'sent'", ["sends"], "coroutine"),
        "async actor meets its limit": Probe("is cancelled", ["never_ends"], "coroutine", limit),
        "generic actor": Probe(RAN, RETURNS, "Generic"),
        "actor's thread": Probe("[True, True]", ["describes_its_thread"]),
        "actor writes": Probe("runs writes", ["writes"]),
        "actor sends": Probe("'sent'", ["sends"]),
        "actor sends with a delay": Probe("before_delay_message", ["sends", 700]),
        "actor's messages are confirmed": Probe("False", ["tells_whether_sending_is_confirmed"]),
        "message is sent twice": Probe(RAN, RETURNS, copies=2),
    }


def _options(queue):
    def step(**options):
        message = Probe("", ["shows"]).message("next step", queue)
        return message | {"options": options}

    # The app has an actor for each of these options, with the same value.
    of_both = {
        "max_age": ("age limit", RETURNS, {"max_age": 1000}),
        "time_limit": ("TimeLimitExceeded", NEVER_ENDS, {"time_limit": 500}),
        "on_success": ("with 7", RETURNS, {"on_success": "callback"}),
        "on_failure": ("with {'type'", RAISES, {"on_failure": "callback"}),
        "on_retry_exhausted": ("with {'retries'", RAISES, {"on_retry_exhausted": "callback"}),
        "max_retries": ("'runs': 3", RAISES, {"max_retries": 2}),
        "min_backoff": ("long delay", RAISES, {"min_backoff": 400}),
        "max_backoff": ("short delay", RAISES, {"min_backoff": 600_000, "max_backoff": 20}),
        "store_results": ("'result': 'missing'", RETURNS, {"store_results": False}),
        "result_ttl": ("'kept for minutes': 60", RETURNS, {"result_ttl": 3_600_000}),
    }
    for option, (sign, args, options) in of_both.items():
        yield f"actor option {option}", Probe(sign, args, f"with_{option}")
        yield f"message option {option}", Probe(sign, args, options=options)

    piped = {"pipe_target": step()}
    for option, probe in {
        "actor_class": Probe("own class", RETURNS, "with_actor_class"),
        "actor_name": Probe(RAN, RETURNS, "Odd name: é/*"),
        "broker": Probe(RAN, RETURNS, "with_broker"),
        "pipe_ignore": Probe("got ((), {})", RETURNS, "with_pipe_ignore", piped),
        # Dramatiq accepts this on an actor, and reads it only from a message.
        "pipe_target": Probe("'runs': 1", RETURNS, "with_pipe_target"),
        "retry_when": Probe("'runs': 3", RAISES, "with_retry_when"),
        "throws": Probe("'runs': 1", RAISES, "with_throws"),
    }.items():
        yield f"actor option {option}", probe

    group = Probe("the group is complete", ["starts_a_group"])
    for option, probe in {
        "pipe_target": Probe("got ((7,), {})", RETURNS, options=piped),
        "pipe_ignore": Probe("got ((),", RETURNS, options={"pipe_target": step(pipe_ignore=True)}),
        "delay": Probe("long delay", RETURNS, options={"pipe_target": step(delay=200)}),
        "eta": Probe("before_delay_message", RETURNS, options={"eta": 1}),
        "eta, null": Probe(RAN, RETURNS, options={"eta": None}),
        "eta, not a number": Probe("before_delay_message", RETURNS, options={"eta": "soon"}),
        "time_limit, endless": Probe(RAN, RETURNS, options={"time_limit": float("inf")}),
        "time_limit, not a number": Probe(RAN, RETURNS, options={"time_limit": "long"}),
        "retries": Probe("'runs': 1", RAISES, options={"retries": 1}),
        "retries, null": Probe(RAN, RETURNS, options={"retries": None}),
        # Dramatiq reads this only from an actor.
        "retry_when": Probe("'runs': 2", RAISES, options={"retry_when": "never"}),
        "traceback": Probe("traceback", RAISES),
        "requeue_timestamp": Probe("requeue_timestamp", RAISES),
        "group_completion_uuid": group,
        "group_completion_callbacks": group,
    }.items():
        yield f"message option {option}", probe


def _fields():
    for name in [*dramatiq_lists.FIELDS, "redelivered", "failed", "message_datetime"]:
        yield f"field {name}", Probe(f"{name} is", ["shows_field", name])
    for name in dramatiq_lists.FIELDS:
        shows = ["shows_type_of_field", name]
        sign = f"{name} is a" if name.startswith("message_") else "'dead letters': 1"
        yield f"without {name}", Probe(sign, shows, UNCOUNTED, fields={name: ABSENT})
    yield "unknown field", Probe("'dead letters': 1", RETURNS, fields={"unknown": 1})
    for kind, id_ in {"number": 5, "empty": "", "long": "i" * 2000, "odd": "é \0\n"}.items():
        shows, fields = ["shows_field", "message_id"], {"message_id": id_}
        yield f"message_id, {kind}", Probe("message_id is", shows, UNCOUNTED, fields=fields)


def _values():
    deep = []
    for _ in range(200):
        deep = [deep]
    for kind, value in {
        "null and booleans": [None, True, False],
        "integers": [0, -1, 2**53 + 1, -(2**64), 10**400],
        "floats": [1.0, -0.0, 0.1, 1e308, 5e-324],
        "floats beyond JSON": [float("nan"), float("inf"), float("-inf")],
        "text": ["", "é😀", "\0\n\u2028\\", '"payload":'],
        "half a surrogate pair": "\ud800",
        "an object's order": {"b": 1, "a": {"": []}},
        "deep lists": deep,
        "a megabyte": "x" * 2**20,
    }.items():
        yield f"value, {kind}", Probe("got", ["shows", value], fields={"kwargs": {"named": value}})


def probes(queue, other_queue, new_queue):
    is_consumed = ["tells_whether_a_new_queue_is_consumed", new_queue]
    return {
        **dict([*_endings(), *_options(queue), *_fields(), *_values()]),
        **_actors(),
        "actor option queue_name": Probe(
            RAN, RETURNS, "with_queue_name", fields={"queue_name": other_queue}
        ),
        "actor declares a queue": Probe("'result': True", is_consumed),
    }
