"""`leasehold doctor`, and what a daemon logs of the same when it starts."""

import json
import re
import shlex
import sys
from contextlib import suppress

import pytest
from pika.exceptions import NackError

from rig import ROOT, Rig, free_port
from rig.other_version import OtherVersion

pytestmark = pytest.mark.xdist_group("managed")

DURABLE = "appendonly yes\nappendfsync always"
# A handler that keeps no child, which the doctor would watch for some seconds.
QUICK = {"kind": "exec", "command": ["true"]}


def configure(rig: Rig, vhost=None, *, url=None, handler=QUICK, **sections) -> dict:
    """With a `vhost`, its policies are read through the management API."""
    amqp = {"url": url or rig.amqp.url, "management_url": vhost and vhost.management_url}
    jobs = {"work": {"queue": rig.queue, "handler": handler}}
    return rig.config(**{"amqp": amqp, "jobs": jobs, "redis": None, **sections})


def problems(rig: Rig, wait: str = "0s") -> list[dict]:
    done = rig.cli("doctor", "--json", "--wait", wait, expect=None)
    found = [
        each for each in map(json.loads, done.stdout.splitlines()) if each["severity"] == "problem"
    ]
    assert done.returncode == bool(found), done.stderr
    return found


def apply(vhost, finding: dict) -> None:
    program, *arguments = shlex.split(finding["fix"].rpartition("run: ")[2])
    assert program == "rabbitmqctl"
    vhost.broker.ctl(*arguments)


@pytest.mark.parametrize("managed", [True, False], ids=["management", "probes"])
def test_a_good_set_up_passes_before_and_after_its_first_run(rig: Rig, vhost, managed):
    rig.private_redis(DURABLE)
    vhost.set_policy("^(?!test-)", {"message-ttl": 1})
    rig.config(amqp={"management_url": vhost.management_url if managed else None})

    done = rig.cli("doctor", "--wait", "1s")

    assert "Found nothing" in done.stderr
    assert ("only probed" in done.stdout) if not managed else done.stdout == ""
    assert vhost.queues() == []
    daemon = rig.start()
    rig.publish({"fail": 1}, message_id="m")
    daemon.wait_settled("done")
    assert problems(rig) == []
    assert len(rig.handler.started()) == 2
    assert [line["message"] for line in daemon.logs(level="WARN")] == ["the attempt failed"]


HARMFUL = [
    ("delivery-limit", 15, {"dead"}),
    ("message-ttl", 500, {"dead", "delay"}),
    ("expires", 1000, {"dead", "delay"}),
    ("dead-letter-routing-key", "parked", {"delay"}),
    ("max-length", 100, {"dead", "delay"}),
]


def harmed(rig: Rig, found: list[dict], key: str) -> set[str]:
    about_key = [each["what"] for each in found if f"`{key}" in each["what"]]
    return {
        end for end in ("dead", "delay") if any(f"{rig.queue}.{end}" in what for what in about_key)
    }


@pytest.mark.parametrize("managed", [True, False], ids=["management", "probes"])
@pytest.mark.parametrize(("key", "value", "queues"), HARMFUL, ids=[each[0] for each in HARMFUL])
def test_a_harmful_policy_is_found_and_its_fix_works(rig: Rig, vhost, managed, key, value, queues):
    vhost.set_policy(rf"^{rig.queue}\.", {key: value})
    configure(rig, vhost if managed else None)

    found = problems(rig, wait="8s" if key == "expires" else "1s")

    assert harmed(rig, found, key) == queues
    apply(vhost, found[0])
    configure(rig, vhost)
    assert problems(rig) == []


@pytest.mark.parametrize("managed", [True, False], ids=["management", "probes"])
def test_so_is_one_on_the_queues_that_an_ordered_queue_adds(rig: Rig, vhost, managed):
    vhost.set_policy(rf"^{rig.queue}\.(ordered|waiting|parked)", {"message-ttl": 500})
    in_order = {"queues": {rig.queue: {"ordered": True}}}
    in_order["redis"] = {"url": rig.private_redis(DURABLE).url}
    configure(rig, vhost if managed else None, **in_order)

    found = problems(rig, wait="1s")

    named = {re.search(rf"gives {rig.queue}\.(\S+)", each["what"])[1] for each in found}
    assert named == {"ordered", "ordered.delay.*", "waiting", "parked"}
    apply(vhost, found[0])
    configure(rig, vhost, **in_order)
    assert problems(rig) == []


def test_an_ordered_queue_needs_permissions_and_room_for_the_queues_that_it_adds(rig: Rig, vhost):
    in_order = {"queues": {rig.queue: {"ordered": True}}}
    in_order["redis"] = {"url": rig.private_redis(DURABLE).url}
    url = vhost.permit("app", read=r"^[^.]*(\.(dead|delay).*)?$")
    configure(rig, vhost, url=url, **in_order)

    [found] = problems(rig)

    for suffix in ("ordered,", "waiting", "parked", "ordered.delay.100"):
        assert f"{rig.queue}.{suffix}" in found["what"]
    apply(vhost, found)
    vhost.limit_queues(19)
    assert "need 20 more" in problems(rig)[0]["what"]
    vhost.limit_queues(20)
    assert problems(rig) == []


def test_an_operator_policy_is_fixed_with_another(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.queue}", {"message-ttl": 86_400_000}, operators=True)
    configure(rig, vhost)

    found = problems(rig)

    assert harmed(rig, found, "message-ttl") == {"dead", "delay"}
    apply(vhost, found[0])
    assert problems(rig) == []


def test_the_fix_for_a_work_queue_keeps_the_rest_of_its_policy(rig: Rig, vhost):
    rig.amqp.declare(rig.queue)
    vhost.set_policy(f"^{rig.queue}$", {"max-length": 5000})
    configure(rig, vhost)

    found = problems(rig)

    [lacking] = [each for each in found if "no dead-letter exchange" in each["what"]]
    assert '"max-length":5000' in lacking["fix"]
    apply(vhost, lacking)
    assert problems(rig) == []


@pytest.mark.parametrize(
    ("suffix", "kind", "arguments", "what"),
    [
        ("", "stream", {}, "is a stream"),
        ("", "classic", {"max_length": 10}, "drops the oldest jobs"),
        ("", "classic", {"expires": 600_000}, "deletes the queue"),
        (
            "",
            "quorum",
            {"delivery_limit": 2, "dead_letter_exchange": "amq.fanout"},
            "gives up on jobs",
        ),
        (".dead", "classic", {"message_ttl": 1000}, "deletes dead letters"),
    ],
)
def test_a_queue_that_was_declared_to_lose_jobs_is_found(
    rig: Rig, vhost, suffix, kind, arguments, what
):
    rig.amqp.declare(rig.queue + suffix, kind, **arguments)
    configure(rig, vhost)

    [found] = problems(rig)

    assert what in found["what"]


BOUNDED = {"max-length": 1}
KEEPS = {"dead-letter-exchange": "amq.fanout"}
REFUSES = {"overflow": "reject-publish"}


def drops_a_job(rig: Rig) -> bool:
    """Whether the queue takes three jobs and loses the first, which no dead-letter queue gets."""
    kept = rig.new_queue("kept")
    rig.amqp.declare(kept, "classic")
    with rig.amqp.channel() as channel:
        channel.queue_bind(kept, "amq.fanout")
    for number in range(3):
        with suppress(NackError):
            rig.publish(number)
    return rig.amqp.take(rig.queue)[0].payload != 0 and rig.amqp.depth(kept) == 0


@pytest.mark.parametrize(
    ("kind", "arguments", "policy", "what"),
    [
        ("quorum", BOUNDED, KEEPS | {"queue-master-locator": "random"}, "drops the oldest"),
        ("classic", BOUNDED, KEEPS | {"delivery-limit": 50}, "drops the oldest"),
        ("quorum", {}, BOUNDED | {"overflow": "reject-publish-dlx"}, "drops the oldest"),
        ("quorum", BOUNDED | REFUSES, {"overflow": "drop-head"}, "drops the oldest"),
        ("quorum", BOUNDED | {"dead-letter-exchange": "absent"}, None, "does not exist"),
        ("classic", {}, BOUNDED | {"dead-letter-exchange": "absent"}, "does not exist"),
    ],
    ids=[
        "a policy that a quorum queue skips",
        "a policy that a classic queue skips",
        "reject-publish-dlx",
        "a policy beats the overflow argument",
        "no exchange for the argument",
        "no exchange for the policy",
    ],
)
def test_a_queue_that_only_seems_to_keep_its_jobs_is_found(
    rig: Rig, vhost, kind, arguments, policy, what
):
    if policy:
        vhost.set_policy(f"^{rig.queue}$", policy)
    rig.amqp.declare(rig.queue, kind, **arguments)
    configure(rig, vhost)

    found = problems(rig)

    assert drops_a_job(rig)
    assert any(what in each["what"] for each in found), found


@pytest.mark.parametrize(
    ("permission", "pattern", "what"),
    [
        ("read", r"^[^.]*(\.dead)?$", ".delay.100"),
        ("write", "^test-", "amq.default"),
        ("configure", "^[^.]*$", ".dead"),
    ],
)
def test_a_missing_permission_is_found_and_the_fix_is_enough_to_run_jobs(
    rig: Rig, vhost, permission, pattern, what
):
    url = vhost.permit("app", **{permission: pattern})
    queues = {rig.queue: {"bindings": [{"exchange": "amq.topic"}]}}
    configure(rig, vhost, url=url, queues=queues)

    [found] = problems(rig)

    assert f"permission to {permission} on" in found["what"]
    assert what in found["what"]
    apply(vhost, found)
    configure(rig, url=url, queues=queues)
    assert problems(rig) == []
    rig.start(rig.config(amqp={"url": url}, queues=queues))
    rig.cli("enqueue", "work", '{"fail": 1}', "--wait")


def test_too_little_room_for_queues_is_found(rig: Rig, vhost):
    configure(rig, vhost)
    vhost.limit_queues(15)

    [found] = problems(rig)

    assert "room for 15 more" in found["what"]
    assert "need 16 more" in found["what"]
    vhost.limit_queues(16)
    assert problems(rig) == []


def test_a_message_size_below_the_bound_is_found(rig: Rig, vhost, limit_message_size):
    limit_message_size(65_536)
    configure(rig, vhost)

    [found] = problems(rig)

    assert "set bounds.body to 65536" in found["fix"]
    configure(rig, vhost, bounds={"body": 65_536})
    assert problems(rig) == []


def test_an_alarm_is_found(rig: Rig, vhost, set_alarm):
    set_alarm(True)
    configure(rig)

    [found] = problems(rig)

    assert "an alarm blocks publishers" in found["what"]


def test_a_broker_that_is_too_old_is_found(rig: Rig):
    configure(rig, url=rig.cleanup.enter_context(OtherVersion(rig.amqp.url, "3.9.9")).url)

    [found] = problems(rig)

    assert "version 3.9.9" in found["what"]


def test_a_missing_exchange_is_found(rig: Rig, vhost):
    configure(rig, vhost, queues={rig.queue: {"bindings": [{"exchange": "absent"}]}})

    [found] = problems(rig)

    assert '"absent"' in found["what"]


def test_servers_that_cannot_be_reached_are_all_named_and_no_password_is(rig: Rig):
    place = f"app:hunter2@127.0.0.1:{free_port()}"
    configure(rig, url=f"amqp://{place}", redis={"url": f"redis://{place}"})

    assert {each["subject"] for each in problems(rig)} == {"RabbitMQ", "Redis"}
    assert "hunter2" not in rig.cli("doctor", expect=1).stdout


def test_a_management_api_that_refuses_the_login_is_found(rig: Rig, vhost):
    configure(rig, amqp={"management_url": vhost.management_url.replace("//", "//app:hunter2@")})

    [found] = problems(rig)

    assert "401" in found["what"]
    assert "hunter2" not in found["what"]


@pytest.mark.parametrize(
    ("settings", "wanted", "what"),
    [
        (f"{DURABLE}\nmaxmemory-policy allkeys-lru", 0, "can evict any of our keys"),
        ("appendonly no", 0, "no append-only file"),
        (DURABLE, 1, "has 0 replicas"),
    ],
    ids=["eviction", "persistence", "replicas"],
)
def test_a_redis_that_would_lose_or_stall_jobs_is_found(rig: Rig, vhost, settings, wanted, what):
    configure(
        rig, vhost, redis={"url": rig.private_redis(settings).url, "wait_for_replicas": wanted}
    )

    assert what in " ".join(each["what"] for each in problems(rig))


def test_a_redis_that_has_filled_up_is_found(rig: Rig, vhost):
    configure(rig, vhost, redis={"url": rig.private_redis(DURABLE).url})
    assert problems(rig) == []

    rig.redis.config_set("maxmemory", "100kb")

    assert "maxmemory" in problems(rig)[0]["what"]


@pytest.mark.parametrize(
    ("handler", "what"),
    [
        ({"kind": "exec", "command": ["no-such-program"]}, "is not found"),
        ({"kind": "process", "command": [sys.executable, "-c", "import absent"]}, "ends before"),
        ({"kind": "http", "url": "http://127.0.0.1:{port}/jobs"}, "takes no connection"),
        (None, "is missing"),
    ],
    ids=["program", "crash", "endpoint", "none"],
)
def test_a_handler_that_cannot_start_is_found(rig: Rig, vhost, handler, what):
    if handler and "url" in handler:
        handler = handler | {"url": handler["url"].format(port=free_port())}
    configure(rig, vhost, handler=handler)

    [found] = problems(rig)

    assert found["subject"] == "job work"
    assert what in found["what"]


def test_a_daemon_logs_what_it_can_see_when_it_starts(rig: Rig, vhost):
    rig.private_redis("appendonly no")
    vhost.set_policy(f"^{rig.queue}", {"message-ttl": 3000})
    url = vhost.permit("app", read=r"^[^.]*(\.dead)?$")

    daemon = rig.start(rig.config(amqp={"url": url, "management_url": vhost.management_url}))

    for what in ("deletes dead letters", "no append-only file", "lacks permission to read"):
        assert "run: " in daemon.wait_log(what, level="WARN")["message"]


def documented_redis_rules(rig: Rig) -> list[str]:
    [line] = re.findall(
        r"^redis-cli ACL SETUSER app (.*)", (ROOT / "docs/config.md").read_text(), re.M
    )
    return shlex.split(line.replace("{shop}", f"{{{rig.namespace}}}"))


@pytest.mark.parametrize(
    ("without", "what"),
    [
        ([], None),
        (["-time"], "may not use TIME"),
        (["-spublish"], "may not publish on the channels"),
    ],
    ids=["as-documented", "time", "channels"],
)
def test_the_redis_users_permissions_are_checked(rig: Rig, vhost, without, what):
    url = rig.private_redis(DURABLE).url.replace("//", "//app:PASSWORD@")
    rig.redis.execute_command("ACL", "SETUSER", "app", *documented_redis_rules(rig), *without)
    configure(rig, vhost, redis={"url": url})

    found = rig.cli_json("doctor", "--json", expect=None)

    if what:
        [finding] = found
        assert what in finding["what"]
        assert "ACL SETUSER" in finding["fix"]
    else:
        assert found == []
        rig.start(rig.config(redis={"url": url}, jobs={"work": rig.job(write=["k"])}))
        rig.cli("enqueue", "work", '{"add": 1}', "--wait")
        for command in ("state list", "status", "lock list", f"pause {rig.queue}", "cancel work m"):
            rig.cli(*command.split())
