"""Django tasks and actors whose jobs have a database, under the config that `init` writes."""

import dramatiq
import pytest
from celery import chord
from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from celery_client import CELERY_ALONE, client

from rig import BINARY, wait_for
from rig.postgres import Database
from rig.rig import merged
from rig.waiting import PATIENCE

TASK_ID = "${headers.id}:${headers.replaced_task_nesting ?? '0'}"
IDS = {
    "celery": dict.fromkeys(["charge", "plain", "exempt", "repeat"], TASK_ID)
    | {"repeat_under_one_id": "${headers.id}"},
    "dramatiq": dict.fromkeys(["charge", "charge_async"], "${payload.message_id}"),
}


class Shop:
    """One framework's daemon, and an account that each test starts at 1,000."""

    def __init__(self, project, postgres, framework):
        self.project, self.rig, self.framework = project, project.rig, framework
        self.database, self.other = Database(postgres), Database(postgres)
        self.database.install(BINARY)
        self.database.sql("CREATE TABLE accounts AS SELECT 0 AS balance")
        self.other.sql("CREATE TABLE visits (n int)")
        project.env |= {
            "APP_DATABASE": self.database.url,
            "APP_DATABASE_OWNER": self.database.owner_url,
            "APP_OTHER_DATABASE": self.other.url,
        }
        project.init(f"--{framework}", f"shop.{framework}")
        self.daemon = project.start(
            redis={"url": self.rig.redis_url},
            databases={"main": {"url": self.database.url}},
            handlers={framework: {"processes": 1}},
            jobs={
                name: {"database": "main", "id": id, "remember": "1h"}
                for name, id in IDS[framework].items()
            },
        )
        self.celery = client(self.rig)

    def reset(self):
        self.database.sql("UPDATE accounts SET balance = 1000")
        for name in ("has run", "seen.notes"):
            (self.rig.folder / name).unlink(missing_ok=True)
        return self

    def run(self, task, *args, outcome="done"):
        before, sent = self.daemon.settled(outcome), None
        if self.framework == "celery":
            sent = self.celery.send_task(task, args)
        else:
            self.rig.publish(dramatiq.Message(self.rig.queue, task, args, {}, {}).encode())
        wait_for(f"the job to be {outcome}", lambda: self.daemon.settled(outcome) > before)
        return sent

    def dead_letter(self):
        return self.rig.amqp.take(self.rig.dead_queue)[0].headers

    def balance(self):
        return self.database.value("SELECT balance FROM accounts")


@pytest.fixture(scope="module")
def shops(new_project, postgres):
    return {name: Shop(new_project(), postgres, name) for name in ("celery", "dramatiq")}


@pytest.fixture(params=["celery", "dramatiq"])
def shop(shops, request):
    return shops[request.param].reset()


@pytest.fixture
def celery_shop(shops):
    return shops["celery"].reset()


@pytest.mark.parametrize(
    "how",
    [
        *("unchanged", "with_a_durable_block", "overtaken_once", "commits_on_an_autocommit_cursor"),
        *("commits_in_its_own_block", "commits_in_sql", "uses_job_transaction"),
        *("turns_autocommit_off", "commits_on_its_own_connection"),
        "commits_in_sql_on_its_own_connection",
    ],
)
def test_a_task_that_runs_twice_charges_once_and_then_sees_its_commit(shop, how):
    sent = shop.run("charge", how)

    assert (shop.balance(), shop.project.notes("seen")) == (900, ["900"])
    assert sent is None or sent.get(PATIENCE) == "charged"


@pytest.mark.parametrize("how", ["defers_once", "tries_checkpoints"])
def test_a_defer_rolls_back_and_no_checkpoint_outlives_the_transaction(shop, how):
    sent = shop.run("charge", how)

    assert (shop.balance(), shop.project.notes("seen")) == (900, ["900"])
    assert sent is None or sent.get(PATIENCE) == "charged"


def test_only_the_jobs_database_is_in_the_transaction(shop):
    shop.run("charge", "writes_to_both_databases")
    assert (shop.balance(), shop.other.value("SELECT count(*) FROM visits")) == (900, 2)


def test_a_commit_outside_a_transaction_is_not_retried_by_the_framework(shop):
    sent = shop.run("charge", "commits_on_its_own_autocommit_connection", outcome="dead")

    assert (shop.dead_letter()["leasehold-reason"], shop.balance()) == ("uncommitted", 900)
    assert sent is None or "outside a transaction" in str(sent.get(PATIENCE, propagate=False))


def test_a_task_that_fails_for_good_writes_nothing(celery_shop):
    celery_shop.run("plain", "unchanged", outcome="dead")

    assert "the first run fails" in celery_shop.dead_letter()["leasehold-error"]
    assert (celery_shop.balance(), celery_shop.project.notes("seen")) == (1000, [])


@pytest.mark.parametrize("how", ["ignores", "retries_without_raising"])
def test_other_endings_of_a_celery_task_charge_once(celery_shop, how):
    sent = celery_shop.run("plain", how)

    assert celery_shop.balance() == 900
    assert sent.state == ("PENDING" if how == "ignores" else "SUCCESS")


def test_a_task_and_each_of_its_replacements_commit(celery_shop):
    before = celery_shop.daemon.settled("done")
    assert celery_shop.run("repeat", 3).get(PATIENCE) == "charged"

    celery_shop.daemon.wait_settled("done", before + 3)
    assert celery_shop.balance() == 700


def test_a_replacement_that_would_be_a_duplicate_is_refused(celery_shop):
    celery_shop.run("repeat_under_one_id", 3, outcome="dead")

    assert f'id = "{TASK_ID}"' in celery_shop.dead_letter()["leasehold-error"]
    assert celery_shop.balance() == 1000


def test_an_overtaken_task_is_never_reported_as_failed(celery_shop):
    signature = celery_shop.celery.signature
    sent = signature("plain", ("overtaken_once",)).on_error(signature("tasks.on_error")).delay()

    assert sent.get(PATIENCE) == "charged"
    assert (celery_shop.balance(), celery_shop.project.notes("errors")) == (900, [])


def test_an_async_actor_does_not_pass_for_protected(shops):
    shop = shops["dramatiq"].reset()
    shop.run("charge_async", outcome="dead")

    assert (shop.dead_letter()["leasehold-reason"], shop.balance()) == ("uncommitted", 900)


def test_a_task_can_ask_for_no_transaction(celery_shop):
    celery_shop.run("exempt", outcome="dead")

    assert celery_shop.dead_letter()["leasehold-reason"] == "uncommitted"
    assert celery_shop.project.notes("seen") == ["900"]


def charge_then_record(shop, how):
    """Sends a chain and a chord at once: the task has a link, and is the header of a chord."""
    signature = shop.celery.signature
    charge = signature("charge", (how,)).on_error(signature("tasks.on_error"))
    charge.link(signature("tasks.record", kwargs={"to": how}))
    return chord([charge], signature("tasks.shown")).delay()


@pytest.mark.parametrize(
    "how",
    [
        *("dies_after_its_commit", "raises_after_its_commit", "raises_after_its_own_commit"),
        "raises_after_a_commit_on_its_own_connection",
    ],
)
def test_the_result_the_link_and_the_chord_follow_a_commit(celery_shop, how):
    assert charge_then_record(celery_shop, how).get(PATIENCE) == repr(((["charged"],), {}))

    assert wait_for("the link", lambda: celery_shop.project.notes(how)) == ["charged"]
    assert (celery_shop.balance(), celery_shop.project.notes("errors")) == (900, [])


def test_a_chain_follows_a_commit_after_which_the_daemon_dies(project, postgres):
    shop = Shop(project, postgres, "celery").reset()
    signature = shop.celery.signature
    sent = signature("charge", ("kills_the_daemon_after_its_commit",)) | signature("tasks.shown")
    result = sent.delay()
    shop.daemon.wait_exit()

    project.rig.start(project.config, env=project.env)

    assert result.get(PATIENCE) == repr((("charged",), {}))
    assert (result.parent.get(PATIENCE), shop.balance()) == ("charged", 900)


def test_a_time_limit_stops_a_task_that_waits_inside_psycopg2(celery_shop):
    sent = celery_shop.celery.send_task("charge", ("waits_in_the_database",), time_limit=0.5)

    with pytest.raises(TimeLimitExceeded):
        sent.get(PATIENCE)
    letter = celery_shop.dead_letter()
    assert letter["leasehold-reason"] == "timed_out"
    assert "in waits_in_the_database" in letter["leasehold-error"]


def test_tasks_that_commit_can_go_back_to_celerys_worker(project, postgres):
    shop = Shop(project, postgres, "celery")
    assert shop.daemon.stop() == 0
    ways = "commits_in_its_own_block", "commits_on_its_own_connection", "sends_a_follow_up"

    with project.celery("--quiet", "--app=shop.celery", "worker", "--pool=solo", *CELERY_ALONE):
        for how in ways:
            assert shop.reset().celery.send_task("charge", (how,)).get(PATIENCE) == "charged"
            assert shop.balance() == 900
        assert wait_for("the follow-up", lambda: project.notes("follow-ups")) == ["sent"]


def test_a_redelivered_duplicate_of_another_task_does_not_take_over_its_result(project, postgres):
    shop = Shop(project, postgres, "celery").reset()
    assert shop.daemon.stop() == 0
    by_argument = merged(project.config, {"jobs": {"charge": {"id": "${payload[0][0]}"}}})
    daemon = project.rig.start(by_argument, env=project.env)
    assert shop.celery.send_task("charge", ("unchanged",)).get(PATIENCE) == "charged"
    assert daemon.stop() == 0

    second = shop.celery.send_task("charge", ("unchanged",))
    with project.rig.amqp.channel() as channel:
        # The message returns to its queue as the channel closes.
        wait_for("the message", lambda: channel.basic_get(project.rig.queue)[0])
    project.rig.start(by_argument, env=project.env)

    with pytest.raises(TaskRevokedError, match="duplicate"):
        second.get(PATIENCE)
    assert shop.balance() == 900
