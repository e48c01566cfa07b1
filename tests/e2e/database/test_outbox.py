"""`leasehold.enqueue` and `leasehold.publish`: what an application's transaction sends."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psycopg
import pytest

from rig import ROOT, Rig, free_port, holds_for, published, wait_for
from rig.ports import is_listening
from shared import events_queue

ENQUEUE = "SELECT leasehold.enqueue(%s, %s)"


def configure(rig: Rig, database, sections=None, **settings):
    """The job has no `database`, so the section alone must be enough."""
    databases = {"main": {"url": database.url}}
    return rig.config(databases=databases, jobs={"work": rig.job(**settings)}, **sections or {})


def enqueue(database, *names, job="work"):
    with database.transaction() as transaction:
        for name in names:
            transaction.execute(ENQUEUE, (job, json.dumps({"name": name})))


def waiting(database):
    return database.value("SELECT count(*) FROM leasehold.outbox")


def wait_empty(database):
    wait_for("the outbox to be empty", lambda: waiting(database) == 0)


def names(rig: Rig):
    return [run.name for run in rig.handler.started()]


def problems(rig: Rig):
    return "\n".join(rig.cli_json("status", "--json", expect=None)[0]["problems"])


def test_a_job_is_sent_if_and_only_if_its_transaction_commits(rig, database):
    daemon = rig.start(configure(rig, database))
    with psycopg.connect(database.url) as app:
        app.execute(ENQUEUE, ("work", '{"name": "rolled back"}'))
        app.rollback()
        app.execute("SAVEPOINT part")
        app.execute(ENQUEUE, ("work", '{"name": "undone"}'))
        app.execute("ROLLBACK TO part")
        [[id]] = app.execute(ENQUEUE, ("work", '{"name": "kept"}'))
        enqueue(database, "meanwhile")
        daemon.wait_settled("done", 1)

    daemon.wait_settled("done", 2)
    wait_empty(database)
    assert names(rig) == ["meanwhile", "kept"]
    assert rig.handler.started("kept")[0].job["id"] == id
    assert daemon.metric("outbox_sent_total") == 2


def test_a_job_has_its_id_its_delay_its_headers_and_the_text_of_its_payload(rig, database):
    rig.start(configure(rig, database))
    payload = r'{"name": "late", "z": "a\u0000b \ud83d é", "a": 1e300}'
    call = "SELECT leasehold.enqueue('work', %s, id => 'o-81', delay => '1.5s', headers => %s)"
    began = time.time()
    with database.transaction() as app:
        app.execute(call, (payload, '{"tenant": "ada"}'))
        app.execute("SELECT leasehold.enqueue('work', jsonb_build_object('name', 'jsonb'))")
        app.execute("SELECT leasehold.enqueue('work', json_build_object('name', 'json'))")
        app.execute("""SELECT leasehold.enqueue('work', '{"name": "past"}', delay => '-1h')""")

    [late] = rig.handler.wait_started(1, "late")
    assert sorted(names(rig)) == ["json", "jsonb", "late", "past"]
    assert (late.job["id"], late.job["headers"]) == ("o-81", {"tenant": "ada"})
    assert payload in late.line
    assert late.started >= began + 1.5


def test_a_publication_has_its_routing_key_its_headers_and_its_properties(rig, database):
    events = events_queue(rig)
    rig.start(configure(rig, database))
    properties = {"content_type": "image/png", "priority": 3, "correlation_id": "c"}
    with database.transaction() as app:
        app.execute("SELECT leasehold.publish('amq.direct', 'nobody', '1')")
        app.execute("""SELECT leasehold.publish('amq.direct', %s, '[2]', '{"a": [1]}')""", [events])
        app.execute(
            "SELECT leasehold.publish('', %s, %s, id => 'i', properties => %s)",
            (events, b"\0\xff", json.dumps(properties)),
        )

    first, second = rig.amqp.take(events, 2)
    assert (first.payload, first.headers) == ([2], {"a": [1]})
    assert (first.properties.content_type, first.properties.delivery_mode) == (
        "application/json",
        2,
    )
    assert (second.body, second.properties.message_id) == (b"\0\xff", "i")
    assert properties.items() <= vars(second.properties).items()
    wait_empty(database)


def test_bad_input_is_refused_in_the_callers_transaction(database):
    deep = "'" + '{"a":' * 40 + "1" + "}" * 40 + "'"
    cases = {
        "enqueue(NULL, '1')": "a job's name must be",
        "enqueue('ship it', '1')": "a job's name must be",
        "enqueue('ship', '{order: 81}')": "invalid input syntax for type json",
        "enqueue('ship', NULL)": "the payload is NULL",
        "enqueue('ship', 81)": "must be JSON, and not of the type integer",
        "enqueue('ship', to_json(repeat('x', 17000000)))": "at most 16 MiB",
        "enqueue('ship', '1', id => '')": "an id must be 1 to 255 bytes",
        "enqueue('ship', '1', id => repeat('é', 128))": "an id must be 1 to 255 bytes",
        "enqueue('ship', '1', delay => '31 days')": "at most 30 days",
        "enqueue('ship', '1', headers => '[]')": "must be a JSON object",
        """enqueue('ship', '1', headers => '{"leasehold-job": 1}')""": "is reserved",
        """enqueue('ship', '1', headers => '{"": 1}')""": "a header's name must be",
        """enqueue('ship', '1', headers => '{"a": 1e400}')""": "too large for AMQP",
        """enqueue('ship', '1', headers => '{"a": {"": 1}}')""": "a header's name must be",
        f"enqueue('ship', '1', headers => {deep})": "nested at most",
        "publish('e', 'k', '1', jsonb_build_object('a', repeat('x', 40000)))": "at most 32 KiB",
        """publish('e', 'k', '1', '{"CC": ["q"]}')""": "is reserved",
        "publish(NULL, 'k', '1')": "an exchange must be",
        "publish('e', repeat('k', 256), '1')": "a routing key must be",
        "publish('', '', '1')": "needs a queue",
        """publish('e', 'k', '1', properties => '{"priority": 256}')""": "priority is a number",
        """publish('e', 'k', '1', properties => '{"expiration": "1"}')""": '"expiration" cannot',
    }
    for call, said in cases.items():
        with pytest.raises(psycopg.Error, match=said), database.transaction() as app:
            app.execute(f"SELECT leasehold.{call}")
    assert waiting(database) == 0


def test_a_role_that_may_only_send_needs_the_manuals_grants_and_can_do_nothing_else(rig, database):
    role = f"web_{database.name}"
    grants = "GRANT USAGE ON SCHEMA leasehold TO web;\n"
    grants += "GRANT EXECUTE ON FUNCTION leasehold.enqueue, leasehold.publish TO web;"
    assert grants in (ROOT / "docs/outbox.md").read_text()
    with psycopg.connect(database.server.url(database.name)) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN")
        admin.execute(grants.replace("web", role))
    rig.start(configure(rig, database))

    with psycopg.connect(database.server.url(database.name, role), autocommit=True) as web:
        web.execute(ENQUEUE, ("work", '{"name": "sent"}'))
        for other in ("* FROM leasehold.outbox", "leasehold.commit('')", "leasehold.sweep(1)"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                web.execute(f"SELECT {other}")
    rig.handler.wait_started(1, "sent")


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "SERIALIZABLE"])
def test_messages_leave_in_the_order_of_their_commits_and_not_of_their_calls(
    rig, database, isolation
):
    events = events_queue(rig)
    through = ["amq.direct", ""]
    with database.transaction(isolation) as late, database.transaction(isolation) as early:
        for number in range(3):
            call = "SELECT leasehold.publish(%s, %s, %s)"
            late.execute(call, (through[number % 2], events, str(3 + number)))
            early.execute(call, (through[number % 2], events, str(number)))
    rig.start(configure(rig, database))
    assert [message.payload for message in rig.amqp.take(events, 6)] == list(range(6))


def test_three_replicas_send_thousands_once_each_and_in_order_while_senders_go_on(rig, database):
    events = events_queue(rig)
    database.sql("CREATE TABLE counter AS SELECT 0 AS n")
    backlog = "SELECT leasehold.publish('', %s, to_json(-n)) FROM generate_series(9000, 1, -1) n"
    database.sql(backlog, events)
    daemons = [rig.start(configure(rig, database), ready=False) for _ in range(3)]

    def send(exchange):
        with psycopg.connect(database.url) as app:
            for _ in range(150):
                [[n]] = app.execute("UPDATE counter SET n = n + 1 RETURNING n - 1")
                app.execute("SELECT leasehold.publish(%s, %s, %s)", (exchange, events, str(n)))
                app.commit()

    with ThreadPoolExecutor() as pool:
        list(pool.map(send, ["", "amq.direct"] * 2))
    wait_empty(database)
    assert [daemon.stop() for daemon in daemons] == [0] * 3
    assert rig.amqp.depth(events) == 9600
    assert [message.payload for message in rig.amqp.take(events, 9600)] == list(range(-9000, 600))


def test_a_job_that_no_replica_knows_waits_holds_up_no_other_and_is_shown(rig, database):
    config = configure(rig, database)
    daemon = rig.start(config)
    newer = config | {"jobs": {"refund": rig.job(queue=rig.new_queue("new"), id="${payload.name}")}}
    database.sql(
        "SELECT leasehold.enqueue('refund', json_build_object('name', 'r' || n)) "
        "FROM generate_series(1, 4500) n"
    )
    enqueue(database, "known")
    daemon.wait_settled("done")

    said = 'Messages for the job "refund" wait in the outbox of main: no replica knows that job.'
    wait_for("status to say so", lambda: said in problems(rig))
    assert ["main", "job:refund", "4500"] in [
        line.split()[:3] for line in rig.cli("status").stdout.splitlines()
    ]
    findings = rig.cli_json("doctor", "--wait", "0s", "--json", expect=None)
    [finding] = [each for each in findings if each["subject"] == "database main"]
    assert '4500 message(s) for the job "refund"' in finding["what"]
    daemon.wait_metric("outbox_messages", 4500)
    assert daemon.metric("outbox_oldest_seconds") >= 1
    assert daemon.is_ready()
    assert "in the outbox of main" in rig.cli("job", "refund", "r4400", config=newer).stdout
    rig.cli("job", "refund", "r4501", config=newer, expect=1)

    rig.start(newer).wait_metric("outbox_sent_total", 4500)
    daemon.wait_metric("outbox_messages", 0)


def test_a_job_is_found_by_its_former_name(rig, database):
    rig.start(configure(rig, database, formerly=["labour"]))
    enqueue(database, "old", job="labour")
    assert rig.handler.wait_started()[0].job["job"] == "work"


@pytest.mark.parametrize("missing", ["exchange", "queue"])
def test_messages_wait_for_a_missing_target_and_keep_their_order(rig, database, missing):
    late, events = rig.new_queue("late"), events_queue(rig)
    address = (late, "") if missing == "exchange" else ("", late)
    rig.start(configure(rig, database))
    with database.transaction() as app:
        for number in range(5):
            app.execute("SELECT leasehold.publish('', %s, %s)", (events, str(number)))
            app.execute("SELECT leasehold.publish(%s, %s, %s)", (*address, str(number)))

    wait_for("status to say so", lambda: f'Messages for the {missing} "{late}"' in problems(rig))
    assert (waiting(database), rig.amqp.depth(events)) == (5, 5)
    rig.amqp.declare(late, "classic")
    with rig.amqp.channel() as channel:
        # An exchange that is declared first and bound later would drop what comes in between.
        arguments = {"alternate-exchange": "amq.fanout"}
        channel.queue_bind(late, "amq.fanout")
        channel.exchange_declare(late, arguments=arguments)
        assert [message.payload for message in rig.amqp.take(late, 5)] == list(range(5))
        channel.exchange_delete(late)


def test_a_queue_that_vanishes_has_no_other_message_sent_twice(rig, database):
    events, gone = events_queue(rig), rig.new_queue("gone")
    rig.amqp.declare(gone, "classic")
    rig.start(configure(rig, database))
    each = "SELECT leasehold.publish('', queue, '1') FROM unnest(%s::text[]) queue"
    database.sql(each, [events, gone])
    wait_empty(database)
    rig.amqp.delete(gone)
    database.sql(each, [events] * 50 + [gone] + [events] * 50)
    wait_for("one row", lambda: waiting(database) == 1)
    assert rig.amqp.depth(events) == 101


def test_a_mandatory_publication_waits_until_a_queue_takes_it(rig, database):
    rig.start(configure(rig, database))
    key = rig.new_queue("events")
    database.sql("SELECT leasehold.publish('amq.direct', %s, '1', mandatory => true)", key)
    wait_for("status to say so", lambda: "has no queue for the message" in problems(rig))
    assert rig.amqp.take(events_queue(rig))[0].payload == 1


def test_a_queue_that_is_deleted_or_full_loses_nothing(rig, database):
    small = rig.new_queue("small")
    rig.amqp.declare(small, "classic", max_length=10, overflow="reject-publish")
    daemon = rig.start(configure(rig, database))
    database.sql(
        "SELECT leasehold.publish('', %s, to_json(n)) FROM generate_series(0, 24) n", small
    )
    enqueue(database, "first")
    daemon.wait_settled("done")
    wait_for("status to say so", lambda: "its queue may be full" in problems(rig))
    assert [rig.amqp.take(small)[0].payload for _ in range(25)] == list(range(25))

    rig.amqp.delete(rig.queue)
    enqueue(database, "second", "third")
    wait_for("both", lambda: {"second", "third"} <= set(names(rig)))


@pytest.mark.xdist_group("managed")
def test_a_message_that_the_broker_finds_too_large_waits_alone(rig, database, limit_message_size):
    limit_message_size(1000)
    daemon = rig.start(configure(rig, database))
    enqueue(database, "before", "x" * 2000, "after")
    daemon.wait_settled("done", 2)
    wait_for("status to say so", lambda: "larger than max_message_size" in problems(rig))
    assert (names(rig), waiting(database)) == (["before", "after"], 1)


def test_rows_wait_while_the_broker_is_down(rig, database):
    link = rig.proxy(rig.amqp.url)
    daemon = rig.start(configure(rig, database, {"amqp": {"url": link.url}}, write="a"))
    link.refuse()
    daemon.wait_unready()
    enqueue(database, *range(50))
    daemon.wait_metric("outbox_messages", 50)
    daemon.wait_log("messages wait in the outbox")

    link.restore()
    daemon.wait_settled("done", 50)
    assert names(rig) == list(range(50))
    wait_for("no receipt", lambda: not rig.redis.exists(f"{{{rig.namespace}}}:receipts"))


def test_while_redis_is_down_only_the_jobs_that_need_it_wait(rig, database):
    link, events = rig.proxy(rig.redis_url), events_queue(rig)
    daemon = rig.start(configure(rig, database, {"redis": {"url": link.url}}, write="a"))
    link.refuse()
    daemon.wait_unready()
    enqueue(database, "one", "two")
    database.sql("SELECT leasehold.publish('', %s, '1')", events)
    rig.amqp.take(events)
    wait_for("two rows", lambda: waiting(database) == 2)

    link.restore()
    daemon.wait_settled("done", 2)
    assert names(rig) == ["one", "two"]


@pytest.mark.parametrize("sent_as", ["job", "publication"])
def test_a_row_that_is_sent_again_after_a_crash_is_applied_once_whatever_its_remember(
    rig, database, sent_as
):
    config = configure(rig, database, write="count", remember="0s")
    first = rig.start(config)
    database.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no'; END$$;"
        "CREATE TRIGGER refuse BEFORE DELETE ON leasehold.outbox FOR EACH ROW "
        "EXECUTE FUNCTION refuse()"
    )
    call = "enqueue('work'" if sent_as == "job" else f"publish('', '{rig.queue}'"
    database.sql(f"""SELECT leasehold.{call}, '{{"add": 1}}') FROM generate_series(1, 3)""")
    first.wait_settled("done", 3)
    # The drain makes the acks safe, so the deliveries' own receipts are gone.
    first.stop()
    database.sql("DROP TRIGGER refuse ON leasehold.outbox")
    assert waiting(database) == 3

    rig.start(config).wait_settled("duplicate", 3)
    wait_empty(database)
    assert rig.state("count") == 3


def test_a_database_that_has_only_an_outbox_does_not_keep_a_replica_from_being_ready(rig, database):
    link = rig.proxy(database.url)
    link.refuse()
    daemon = rig.start(configure(rig, link))
    enqueue(database, "one")
    holds_for("nothing to be sent", lambda: not names(rig) and daemon.is_ready(), 1)
    link.restore()
    daemon.wait_settled("done")


def test_the_table_stays_level_under_a_steady_load(rig, database):
    events = rig.new_queue("nobody")
    rig.start(configure(rig, database))
    sizes = []
    for _ in range(6):
        database.sql(
            "SELECT leasehold.publish('amq.direct', %s, '1') FROM generate_series(1, 3000)", events
        )
        wait_empty(database)
        # This stands in for autovacuum, which comes once a minute.
        with psycopg.connect(database.owner_url, autocommit=True) as owner:
            owner.execute("VACUUM leasehold.outbox")
        sizes.append(database.value("SELECT pg_total_relation_size('leasehold.outbox')"))
    assert sizes[-1] <= 1.5 * sizes[2], sizes


def test_the_shop_ships_each_order_that_it_has_accepted(rig, database):
    config = published.example(rig, "shop")
    database.sql((rig.folder / "tables.sql").read_text())
    config["databases"]["main"]["url"] = database.url
    config["jobs"]["ship"]["handler"]["command"][0] = sys.executable
    env, port = {"DATABASE_URL": database.url, "PYTHONPATH": str(ROOT / "python")}, free_port()
    command = [sys.executable, "web.py", str(port)]
    web = subprocess.Popen(command, cwd=rig.folder, env=os.environ | env, stderr=subprocess.DEVNULL)
    rig.cleanup.callback(rig.cleanup.enter_context(web).kill)
    wait_for("the shop", lambda: is_listening(port))

    def request(path, order=None):
        body = order and json.dumps(order).encode()
        with urlopen(f"http://127.0.0.1:{port}/orders{path}", body) as answer:
            return json.load(answer)

    with pytest.raises(OSError, match="400"):
        request("", {"item": "unicorn", "quantity": 1})
    ids = [request("", {"item": "kettle", "quantity": 3})["order"] for _ in range(40)]
    assert request(f"/{ids[0]}") == {"state": "placed"}
    rig.start(config, env=env).wait_settled("done", 40)

    assert sorted(request(f"/{id}")["state"] for id in ids) == ["shipped"] * 33 + ["sold out"] * 7
    assert dict(database.sql("SELECT * FROM stock")) == {"kettle": 1, "teapot": 100}
