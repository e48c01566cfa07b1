"""Unchanged Celery tasks, under the config that `init --celery` writes."""

import datetime
import decimal
import time
import uuid

import pytest
from celery import chain, chord, group
from celery.exceptions import NotRegistered, TaskRevokedError, TimeLimitExceeded
from celery_client import client

from rig import wait_for
from rig.waiting import PATIENCE

LOCK = "account:${payload[1].account ?? payload[0][0]}"


@pytest.fixture(scope="module")
def daemon(shared_project):
    shared_project.init("--celery", "tasks")
    return shared_project.start(defaults={"remember": "1h"}, jobs={"deposit": {"write": [LOCK]}})


@pytest.fixture(scope="module")
def app(shared_project, daemon):
    return client(shared_project.rig)


@pytest.fixture
def task(app):
    return lambda name, *args, **kwargs: app.signature(f"tasks.{name}", args, kwargs)


def run(signature, **options):
    return signature.apply_async(**options).get(PATIENCE)


def dead_letter(project):
    [letter] = project.rig.amqp.take(project.rig.dead_queue)
    return letter.headers


def test_chains_groups_and_chords_give_their_results(task):
    assert run(chain(task("add", 1, 2), task("add", 10), task("add", 100))) == 113
    assert run(group(task("add", n, n) for n in range(20))) == [2 * n for n in range(20)]
    assert run(chord([task("add", n, 1) for n in range(200)], task("total"))) == 20100


def test_links_and_error_links_are_called(shared_project, task):
    task("add", 2, 3).apply_async(link=task("record", to="linked"))
    failed = task("fail", "no stock").apply_async(link_error=task("on_error"))

    assert wait_for("the link", lambda: shared_project.notes("linked")) == ["5"]
    assert wait_for("the error link", lambda: shared_project.notes("errors")) == [
        f"{failed.id} no stock"
    ]
    assert dead_letter(shared_project)["id"] == failed.id


def test_a_task_that_fails_for_good_is_a_dead_letter_with_its_traceback(shared_project, task):
    with pytest.raises(KeyError, match="still missing"):
        run(task("never_works"))

    error = dead_letter(shared_project)["leasehold-error"]
    assert "in never_works" in error and "KeyError: 'still missing'" in error
    assert len(shared_project.notes("never_works")) == 3


def test_retries_and_replacements_are_not_taken_for_duplicates(task):
    assert run(task("retries_twice")) == 2
    assert run(task("counts_down", 3)) == "lift-off"


def test_a_retry_returns_to_the_queue_that_the_task_was_routed_to(shared_project, task):
    queue = f"{shared_project.rig.queue}-mail"
    assert run(task("mail"), queue=queue) == queue


def test_a_task_waits_in_the_broker_for_its_countdown_or_eta(shared_project, task):
    start = time.time()
    india = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    eta = datetime.datetime.fromtimestamp(start + 2, india)
    results = task("now").apply_async(countdown=2), task("now").apply_async(eta=eta)

    # A short delay can be over before the test has looked.
    task("now").apply_async(countdown=3600)

    rig = shared_project.rig
    wait_for("a delay queue to hold one", lambda: rig.amqp.delayed(rig.queue))
    assert min(result.get(PATIENCE) for result in results) >= start + 2


def test_an_expired_task_is_revoked_and_does_not_run(shared_project, task):
    past = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=1)
    with pytest.raises(TaskRevokedError):
        # As a header, since the option would have the broker drop the message first.
        run(task("record", to="expired"), headers={"expires": past.isoformat()})
    assert shared_project.notes("expired") == []


def test_a_plain_message_gives_the_task_the_request_that_celerys_class_would(task):
    options = {"priority": 3, "headers": {"tenant": "north"}, "link": task("shown")}
    # Any time limit takes the way through that class.
    plain, full = (
        run(task("own_request"), **options),
        run(task("own_request"), time_limit=60, **options),
    )

    assert plain.keys() == full.keys()
    differing = {name for name in plain if plain[name] != full[name]}
    assert differing <= {"id", "root_id", "correlation_id", "properties", "timelimit", "time_limit"}


def test_arguments_keep_their_types(task):
    args = uuid.uuid4(), datetime.date(2031, 1, 2), decimal.Decimal("1.10"), 2**70, "é\u2028"
    assert run(task("shown", *args, ratio=float("nan"))) == repr((args, {"ratio": float("nan")}))
    assert run(task("shown", *args), compression="gzip") == repr((args, {}))


@pytest.mark.parametrize(
    "account", [uuid.uuid4(), datetime.date(2031, 1, 2), decimal.Decimal("1.5")]
)
def test_typed_arguments_make_the_keys_that_their_text_would(task, account):
    assert run(task("deposit", account, 1))["key"] == f"account:{account}"
    assert run(task("deposit", account=account, amount=1))["key"] == f"account:{account}"


def test_state_is_committed_once_and_not_by_a_try_that_is_retried(shared_project, daemon, task):
    results = [task("deposit", "a", 5, tries=n % 3).delay() for n in range(30)]

    assert len({result.get(PATIENCE)["fence"] for result in results}) == 30
    rig = shared_project.rig
    wait_for("the last commit", lambda: rig.state("account:a") >= 150)
    assert rig.state("account:a") == 150


def test_a_task_that_prints_and_reads_does_not_disturb_the_protocol(daemon, task):
    assert run(group(task("noisy") for _ in range(6))) == [""] * 6
    for text in ("from print", "from the descriptor", "from a subprocess", "importing the app"):
        daemon.wait_log(text, stream="stderr")
    assert not daemon.logs("malformed")


def test_a_soft_time_limit_is_raised_inside_the_task(task):
    assert run(task("tidies_up")) == "tidied"


def test_a_hard_time_limit_fails_the_task_and_replaces_its_process(shared_project, task):
    with pytest.raises(TimeLimitExceeded):
        run(task("hangs"), time_limit=0.3)

    assert "in hangs" in dead_letter(shared_project)["leasehold-error"]
    assert run(group(task("add", n, 0) for n in range(4))) == [0, 1, 2, 3]


def test_a_message_of_protocol_1_takes_the_lock_of_its_job(shared_project, app):
    for number, call in enumerate(
        [{"args": ["old", 1]}, {"kwargs": {"account": "old", "amount": 1}}]
    ):
        message = {"task": "tasks.deposit", "id": f"protocol-1-{number}", **call}
        shared_project.rig.publish(message, content_type="application/json")
        assert app.AsyncResult(message["id"]).get(PATIENCE)["key"] == "account:old"


def test_an_eta_with_no_offset_is_in_utc(task):
    eta = time.time() + 1
    naive = datetime.datetime.fromtimestamp(eta, datetime.UTC).replace(tzinfo=None)
    assert eta <= run(task("now"), headers={"eta": naive.isoformat()}) < eta + PATIENCE


def test_a_task_runs_again_if_it_asks_to_be_requeued_or_its_process_dies(task):
    assert run(task("requeues_once")) == "second time"
    assert run(task("crashes_once")) == "survived"


def test_a_task_that_a_hook_rejects_is_kept_and_does_not_run_again(shared_project, task):
    task("regrets").delay()
    assert "on second thoughts" in dead_letter(shared_project)["leasehold-error"]
    assert shared_project.notes("regrets") == ["ran"]


def test_an_ignored_task_is_done_and_has_no_result(daemon, task):
    result = task("ignores").delay()
    daemon.wait_settled("done", job_name="ignores")
    assert result.state == "PENDING"


def test_an_unknown_task_fails_and_is_kept(shared_project, task):
    with pytest.raises(NotRegistered):
        run(task("of_a_later_version"))
    assert "tasks.of_a_later_version" in dead_letter(shared_project)["leasehold-error"]


def test_pickle_is_refused_by_an_app_that_does_not_accept_it(shared_project, task):
    task("record", to="pickled").apply_async(serializer="pickle")
    assert "ContentDisallowed" in dead_letter(shared_project)["leasehold-error"]
    assert shared_project.notes("pickled") == []


@pytest.mark.parametrize("body", [b"[1]", b'"text"', b"{broken", b"[[], 5, 6]"])
def test_a_message_that_is_no_task_is_a_dead_letter(shared_project, daemon, body):
    headers = {"task": "tasks.add", "id": str(uuid.uuid4())}
    shared_project.rig.publish(body, headers=headers, content_type="application/json")
    assert "Celery cannot take this message" in dead_letter(shared_project)["leasehold-error"]
