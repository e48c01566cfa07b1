"""Sending from Python's drivers and from a Django view, and starting a framework's task by name."""

import asyncio
import json
import os
import subprocess
import sys
import time
from datetime import timedelta

import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from celery_client import client
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

import leasehold
from rig import free_port, wait_for
from rig.ports import LOOPBACK
from rig.postgres import PgBouncer
from rig.waiting import PATIENCE

ODD = {"text": "100% a\0b \ud83d é", "number": 1e300}


def test_each_driver_sends_through_pgbouncer_if_and_only_if_it_commits(rig, database):
    pooler = rig.run_server(PgBouncer(rig.folder / "pgbouncer", database.server.port))
    url = database.url.replace(f":{database.server.port}", f":{pooler.port}")
    address = sqlalchemy.make_url(url)
    daemon = rig.start(rig.config(databases={"main": {"url": url}}))

    def send(name, connection):
        leasehold.enqueue(connection, "work", {"name": "undone"})
        connection.rollback()
        options = {"id": name, "delay": timedelta(milliseconds=1), "headers": {"by": name}}
        assert leasehold.enqueue(connection, "work", ODD, **options) == name
        leasehold.publish(connection, "", rig.queue, b"\xff", id=f"{name} bytes")
        connection.commit()
        connection.close()

    async def send_async(name, connection, transaction):
        with pytest.raises(TypeError, match="await enqueue_async"):
            leasehold.enqueue(connection, "work")
        async with transaction:
            options = {"id": name, "delay": "1ms", "headers": {"by": name}}
            await leasehold.enqueue_async(connection, "work", ODD, **options)
            await leasehold.publish_async(connection, "", rig.queue, b"\xff", id=f"{name} bytes")
        await connection.close()

    async def send_all_async():
        connection = await asyncpg.connect(url, statement_cache_size=0)
        await send_async("asyncpg", connection, connection.transaction())
        connection = await psycopg.AsyncConnection.connect(url)
        await send_async("async psycopg", connection, connection.transaction())
        engine = sqlalchemy_asyncio.create_async_engine(
            address.set(drivername="postgresql+psycopg")
        )
        session = sqlalchemy_asyncio.AsyncSession(engine)
        await send_async("async session", session, session.begin())
        await engine.dispose()

    send("psycopg", psycopg.connect(url))
    send("psycopg2", psycopg2.connect(url))
    send(
        "session",
        orm.Session(sqlalchemy.create_engine(address.set(drivername="postgresql+psycopg2"))),
    )
    asyncio.run(send_all_async())

    daemon.wait_settled("done", 12)
    jobs = {run.job["id"]: run.job for run in rig.handler.started()}
    for name in ("psycopg", "psycopg2", "session", "asyncpg", "async psycopg", "async session"):
        assert (jobs[name]["payload"], jobs[name]["headers"]) == (ODD, {"by": name})
        assert jobs[f"{name} bytes"]["body_base64"] == "/w=="


def start(project, database, framework, app):
    project.init(f"--{framework}", app)
    return project.start(databases={"main": {"url": database.url}})


def request(project, database, what, outcome="commits"):
    """The view has no way to the broker."""
    env = os.environ | project.env | {"APP_BROKER": f"amqp://{LOOPBACK}:{free_port()}"}
    env |= {"PGHOST": LOOPBACK, "PGPORT": str(database.server.port), "PGUSER": "app"}
    command = [sys.executable, "web.py", what, outcome, database.name]
    return subprocess.check_output(command, cwd=project.rig.folder, env=env, text=True).split()[-1]


def test_a_django_view_sends_celerys_signatures_in_its_transaction(project, database):
    database.sql("CREATE TABLE orders (what text)")
    project.env["APP_SETTINGS"] = json.dumps({"accept_content": ["json", "pickle"]})
    daemon, app = start(project, database, "celery", "tasks"), client(project.rig)

    def result(what):
        return app.AsyncResult(request(project, database, what)).get(PATIENCE)

    for what in ("task", "chain", "chord"):
        request(project, database, what, "fails")
    assert [result(what) for what in ("task", "chain", "chord")] == [3, 7, 10]
    assert result("pickled") == "(({1},), {})"
    began = time.time()
    assert result("delayed") >= began + 2
    daemon.wait_settled("done", 8)
    assert database.value("SELECT count(*) FROM orders") == 5


def test_a_django_view_sends_dramatiqs_messages_in_its_transaction(project, database):
    database.sql("CREATE TABLE orders (what text)")
    start(project, database, "dramatiq", "actors")
    undone = request(project, database, "actor", "fails")
    request(project, database, "actor")
    assert wait_for("the pipeline's end", lambda: project.notes("3")) == ["ran"]
    assert project.notes(undone) == []


@pytest.mark.parametrize("protocol", [1, 2])
def test_the_command_sql_and_a_follow_up_each_start_a_celery_task(project, database, protocol):
    project.env["APP_SETTINGS"] = json.dumps({"task_protocol": protocol})
    project.init("--celery", "tasks")
    key = (
        "payload.kwargs.account ?? payload.args[0]"
        if protocol == 1
        else "payload[1].account ?? payload[0][0]"
    )
    daemon = project.start(
        databases={"main": {"url": database.url}},
        jobs={"deposit": {"write": f"account:${{{key}}}"}},
    )
    rig, app = project.rig, client(project.rig)

    def enqueue(*arguments, **options):
        return rig.cli("enqueue", *arguments, config=project.config, **options)

    enqueue("deposit", '["ada", 1]')
    enqueue("deposit", '{"account": "ada", "amount": 10}')
    database.sql(
        """SELECT leasehold.enqueue('deposit', '{"args": ["ada"], "kwargs": {"amount": 100}}')"""
    )
    database.sql("""SELECT leasehold.enqueue('tasks.deposit', '["ada", 1000]')""")
    daemon.wait_settled("done", 4)
    assert rig.state("account:ada") == 1111

    enqueue("sends_follow_ups", "null")
    assert app.AsyncResult("by-job").get(PATIENCE) == "((), {'by': 'name'})"
    assert app.AsyncResult("by-signature").get(PATIENCE) == "((3,), {})"
    assert "may be two arguments" in enqueue("add", "[[1], {}]", expect=2).stderr
    [other] = [name for name in project.config["jobs"] if name.endswith("work_other")]
    assert "which task to run" in enqueue(other, "[]", expect=2).stderr
    database.sql("SELECT leasehold.enqueue('add', '[[1], {}]')")
    error = wait_for("the cause", lambda: database.value("SELECT max(error) FROM leasehold.outbox"))
    assert ("may be two arguments" in error, daemon.settled("dead")) == (True, 0)


def test_the_command_sql_and_a_follow_up_each_start_a_dramatiq_actor(project, database):
    start(project, database, "dramatiq", "actors")
    project.rig.cli("enqueue", "record", '{"to": "by-command"}', config=project.config)
    database.sql("SELECT leasehold.enqueue('sends_follow_ups', 'null')")
    for name in ("by-command", "by-job", "by-message"):
        assert wait_for(name, lambda name=name: project.notes(name)) == ["ran"]
