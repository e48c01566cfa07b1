"""A database's `url` means what it does to libpq, which psycopg uses here to show that."""

import json
import socket
from contextlib import suppress

import psycopg
import pytest

from rig import BINARY, Rig, free_port, wait_for
from rig.certificates import issue, issue_all
from rig.postgres import Database, Postgres, Standby
from test_database import claim_of, commit, configure, refusal, send
from test_database_setup import configure as configure_url
from test_database_setup import findings


def we_connect(rig: Rig, url):
    configure_url(rig, url)
    return all(finding["severity"] == "note" for finding in findings(rig))


def libpq_connects(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
    return False


def test_sockets_keywords_and_several_hosts(rig):
    server = Postgres(rig.folder / "postgres")
    server.settings["unix_socket_directories"] = server.folder
    database = Database(rig.run_server(server))
    database.install(BINARY)
    name, port, closed = database.name, server.port, free_port()
    silent = rig.cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]

    for url in [
        f"postgresql://app@/{name}?host={server.folder}&port={port}",
        f"postgresql://app@:{port}/{name}?host={server.folder}&sslmode=require",
        f"host=127.0.0.1 port={port} dbname={name} user=app sslmode=prefer",
        f"host=no.such.host.invalid hostaddr=127.0.0.1 port = {port} dbname='{name}' user=app",
        f"postgres://app@127.0.0.1:{closed},127.0.0.1:{port}/{name}?target_session_attrs=read-write",
        f"postgres://app@127.0.0.1:{silent},127.0.0.1:{port}/{name}?connect_timeout=2",
        f"{database.url}?application_name=shop&keepalives_idle=30&options=-c%20work_mem%3D8MB",
    ]:
        assert (libpq_connects(url), we_connect(rig, url)) == (True, True), url

    configure_url(rig, f"postgres://app@127.0.0.1:{closed},127.0.0.1:{port}/absent")
    [finding] = findings(rig)
    assert f"127.0.0.1:{closed}: " in finding["what"]
    assert 'database "absent" does not exist' in finding["what"]


def test_each_sslmode_accepts_and_refuses_what_it_does_in_libpq(rig):
    issue_all(rig.folder)
    server = Postgres(rig.folder / "postgres", ssl="on")
    for setting, name in {"ca": "ca.pem", "cert": "server.pem", "key": "server.key"}.items():
        server.settings[f"ssl_{setting}_file"] = server.write(name, (rig.folder / name).read_text())
    rules = "hostssl all app all trust\nhostssl all owner all trust clientcert=verify-ca\n"
    server.settings["hba_file"] = server.write("hba.conf", "host all all all trust")
    database = Database(rig.run_server(server))
    database.install(BINARY)
    server.settings["hba_file"] = server.write("hba.conf", rules + "host all postgres all trust")
    server.restart()

    ours, other = (f"sslrootcert={rig.folder / name}" for name in ("ca.pem", "other-ca.pem"))
    identity = f"sslcert={rig.folder / 'client.pem'} sslkey={rig.folder / 'client.key'}"
    # The certificate is for the address, and so not for this name.
    misnamed = "host=db.invalid hostaddr=127.0.0.1"
    cases = {
        "sslmode=disable": False,
        "sslmode=allow": True,
        "sslmode=prefer": True,
        "sslmode=require": True,
        f"sslmode=require {other}": False,
        f"sslmode=require {ours} {misnamed}": True,
        f"sslmode=verify-ca {ours} {misnamed}": True,
        f"sslmode=verify-ca {other}": False,
        "sslmode=verify-ca": False,
        f"sslmode=verify-full {ours}": True,
        f"sslmode=verify-full {ours} {misnamed}": False,
        "sslmode=require channel_binding=require": False,
        "sslmode=require user=owner": False,
        f"sslmode=require user=owner {identity}": True,
    }
    for keywords, connects in cases.items():
        url = f"host=127.0.0.1 port={server.port} dbname={database.name} user=app {keywords}"
        assert (libpq_connects(url), we_connect(rig, url)) == (connects, connects), keywords

    with psycopg.connect(server.url()) as admin:
        admin.execute("SET password_encryption = 'scram-sha-256'")
        admin.execute("ALTER ROLE app PASSWORD 'secret'")
    server.write("hba.conf", "hostssl all app all scram-sha-256\nhost all postgres all trust")
    server.restart()
    assert we_connect(
        rig, f"{database.url}?sslmode=require&channel_binding=require&password=secret"
    )


def test_a_certificate_that_signs_itself_can_be_its_own_authority(rig):
    for name in ("server", "other"):
        issue(rig.folder, name, "-addext", "subjectAltName=IP:127.0.0.1")
    server = Postgres(rig.folder / "postgres", ssl="on")
    for setting, name in {"cert": "server.pem", "key": "server.key"}.items():
        server.settings[f"ssl_{setting}_file"] = server.write(name, (rig.folder / name).read_text())
    database = Database(rig.run_server(server))
    database.install(BINARY)

    for name, connects in {"server": True, "other": False}.items():
        url = f"{database.url}?sslmode=verify-full&sslrootcert={rig.folder / name}.pem"
        assert (libpq_connects(url), we_connect(rig, url)) == (connects, connects)
    configure_url(rig, f"{database.url}?sslmode=require")
    assert "accepts any server" in findings(rig)[0]["what"]


@pytest.mark.parametrize("attributes", ["", "?target_session_attrs=read-write"])
def test_a_failover_to_the_other_host_loses_nothing_that_postgresql_kept(rig, attributes):
    primary = rig.run_server(Postgres(rig.folder / "primary"))
    database = Database(primary)
    database.install(BINARY)
    standby = rig.run_server(Standby(rig.folder / "standby", primary))
    hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
    database.url = f"postgres://app@{hosts}/{database.name}{attributes}"
    daemon = rig.start(configure(rig, database))
    database.url = f"postgres://app@{hosts}/{database.name}?target_session_attrs=read-write"

    send(rig, "committed", write="a")
    send(rig, "running", write="b")
    running = claim_of(rig, "running")
    follow_up = {"enqueue": [{"job": "receipt", "payload": {"name": "follow-up"}}]}
    commit(database, claim_of(rig, "committed"), follow_up)
    with database.transaction() as app:
        app.execute("SELECT leasehold.enqueue('later', %s)", [json.dumps({"name": "from outbox"})])
    standby.wait_caught_up()
    primary.kill()
    rig.handler.open("committed")
    daemon.wait_unready()
    standby.promote()

    daemon.wait_ready()
    commit(database, running)
    rig.handler.open("running")
    daemon.wait_settled("done", 3)
    assert refusal(database, running) == "LH001"
    config = configure(rig, database)
    config["jobs"] = {"later": rig.job(queue=rig.new_queue("later"))}
    rig.start(config)
    wait_for("the outbox's job", lambda: rig.handler.started("from outbox"))
    started = sorted(run.name for run in rig.handler.started())
    assert started == ["committed", "follow-up", "from outbox", "running"]
