"""Setting a database up: the config, `migrate`, rights, TLS, `doctor` and the example."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from rig import BINARY, ROOT, Rig, published, wait_for
from rig.certificates import issue, issue_all
from rig.postgres import GRANTS, Database, Postgres


def configure(rig: Rig, url, server=None, **settings):
    job = rig.job(**{"id": "${payload.id}", "database": "main", **settings})
    return rig.config(databases={"main": {"url": url, **(server or {})}}, jobs={"work": job})


def findings(rig: Rig):
    lines = rig.cli_json("doctor", "--wait", "0s", "--json", expect=None)
    return [line for line in lines if line["subject"] == "database main"]


@pytest.mark.parametrize(
    ("url", "settings", "said"),
    [
        ("", {"id": None}, "jobs.work.id: is missing"),
        ("", {"id": "${headers.id}:${headers.retries}"}, "use the task's id alone"),
        ("", {"remember": "0s"}, "jobs.work.remember: must be more"),
        ("", {"locking": "optimistic"}, "each would void the other's claim"),
        ("", {"commit": "grouped"}, "cannot be grouped"),
        ("", {"database": "postgres://app:hunter2@db"}, "no section has this name"),
        ("mysql://app:hunter2@db/shop", {}, "must start with postgres://"),
        ("postgres://app:hunter2@db/shop?sslmode=on", {}, "sslmode must be verify-full"),
        ("host=db password=hunter2 sslcert=mine", {}, "both sslcert and sslkey"),
    ],
)
def test_check_refuses_what_cannot_work(rig, url, settings, said):
    configure(rig, url or "postgres://db/shop", **settings)
    error = rig.cli("check", expect=2).stderr
    assert said in error
    assert "hunter2" not in error


def test_jobs_wait_for_the_schema_and_the_grants_and_readiness_says_so(rig, postgres):
    database = Database(postgres)
    as_owner = rig.write_config(configure(rig, database.owner_url))
    daemon = rig.start(configure(rig, database.url), ready=False)

    def wait_trouble(text):
        wait_for(text, lambda: text in daemon.get("/readyz")[1])

    wait_trouble("run: leasehold database migrate main")
    rig.cli("enqueue", "work", '{"id": 1, "gate": "never"}')
    assert findings(rig)[0]["fix"] == "run: leasehold database migrate main"
    assert "permission denied" in rig.cli("database", "migrate", "main", expect=1).stderr
    assert "its databases are: main" in rig.cli("database", "migrate", "x", expect=2).stderr

    def migrate(_):
        return rig.cli("database", "migrate", "main", config=as_owner).stderr

    with ThreadPoolExecutor() as pool:
        assert sorted("now has" in said for said in pool.map(migrate, range(3))) == [0, 0, 1]
    wait_trouble("grant it USAGE")
    assert not rig.handler.started()

    assert GRANTS.strip() in (ROOT / "docs/database.md").read_text()
    database.sql(GRANTS)
    assert rig.handler.wait_started()[0].attempt == 1
    assert findings(rig) == []
    with pytest.raises(psycopg.errors.InsufficientPrivilege), database.transaction() as app:
        app.execute("SELECT FROM leasehold.claims")

    database.sql(
        "CREATE OR REPLACE FUNCTION leasehold.version() RETURNS int LANGUAGE sql AS 'SELECT 3'"
    )
    wait_trouble("newer than this program")
    assert "newer" in rig.cli("database", "migrate", "main", config=as_owner, expect=1).stderr


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("synchronous_commit = off", "a crash can undo"),
        ("default_transaction_read_only = on", "read-only"),
    ],
)
def test_doctor_finds_settings_that_would_lose_or_stall_jobs(rig, database, setting, said):
    database.sql(f"ALTER DATABASE {database.name} SET {setting}")
    configure(rig, database.url)
    [finding] = findings(rig)
    assert (finding["severity"], said in finding["what"]) == ("problem", True)


def test_tls_is_verified_and_a_password_file_is_read_again(rig):
    issue_all(rig.folder)
    server = Postgres(rig.folder / "postgres", ssl="on")
    for setting, name in {"ca": "ca.pem", "cert": "server.pem", "key": "server.key"}.items():
        server.settings[f"ssl_{setting}_file"] = server.write(name, (rig.folder / name).read_text())
    rules = (
        "hostssl all app all scram-sha-256 clientcert=verify-ca\nhost all postgres,owner all trust"
    )
    server.settings["hba_file"] = server.write("hba.conf", rules)
    database = Database(rig.run_server(server))
    database.install(BINARY)
    with psycopg.connect(server.url()) as admin:
        admin.execute("SET password_encryption = 'scram-sha-256'")
        admin.execute("ALTER ROLE app PASSWORD 'p@ss:/w?rd#%2f é'")
    password = rig.folder / "password"
    password.write_text("last-month")

    def login(authority):
        tls = {"ca_file": authority, "cert_file": "client.pem", "key_file": "client.key"}
        return configure(rig, database.url, {"password_file": str(password), "tls": tls})

    login("other-ca.pem")
    assert "invalid peer certificate" in findings(rig)[0]["what"]
    daemon = rig.start(login("ca.pem"), ready=False)
    daemon.wait_log("password authentication failed")
    password.write_text("p@ss:/w?rd#%2f é\r\n")
    daemon.wait_ready()
    assert "last-month" not in daemon.output()


@pytest.mark.parametrize("query", ["", "?sslmode=prefer"])
def test_without_a_mode_tls_is_tried_first_and_plain_text_only_where_it_fails(rig, query):
    issue(rig.folder, "server")
    server = Postgres(rig.folder / "postgres", ssl="on")
    for setting, name in {"cert": "server.pem", "key": "server.key"}.items():
        server.settings[f"ssl_{setting}_file"] = server.write(name, (rig.folder / name).read_text())
    rules = "hostssl all owner all reject\nhost all all all trust"
    server.settings["hba_file"] = server.write("hba.conf", rules)
    database = Database(rig.run_server(server))
    database.install(BINARY)

    def uses_tls(url):
        with rig.start(configure(rig, url)), psycopg.connect(server.url()) as admin:
            ours = (
                "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'leasehold'"
            )
            latest = admin.execute(f"SELECT ssl FROM {ours} ORDER BY backend_start DESC")
            return latest.fetchall()[0][0]

    assert uses_tls(database.url + query) is True
    assert uses_tls(database.url + "?sslmode=disable") is False
    assert uses_tls(database.owner_url + query) is False
    configure(rig, database.url + query, {"tls": {"ca_file": "server.pem"}})
    assert "invalid peer certificate" in findings(rig)[0]["what"]

    server.stop()
    # The daemon has no cipher in common with this server.
    server.settings |= {"ssl_max_protocol_version": "TLSv1.2", "ssl_ciphers": "AES128-SHA"}
    server.start()
    assert uses_tls(database.url + query) is False


def test_the_example_applies_2000_transfers_once_through_kills_and_leaves_no_row(rig, database):
    config = published.example(rig, "postgres")
    database.sql((rig.folder / "accounts.sql").read_text())
    database.sql("INSERT INTO accounts SELECT n, 10000 FROM generate_series(0, 399) n")
    # The daemon's own calls must not depend on the role's isolation level.
    database.sql(
        f"ALTER DATABASE {database.name} SET default_transaction_isolation = 'repeatable read'"
    )
    config["databases"]["main"]["url"] = database.url
    config["handlers"]["bank"]["command"][0] = sys.executable
    config["handlers"]["bank"]["in_flight"] = 8
    config["locks"] = {"lease": "2s"}
    env = {"DATABASE_URL": database.url, "PYTHONPATH": str(ROOT / "python")}
    orders = [
        {"id": f"t-{n}", "from": str(n % 400), "to": str(n * 7 % 399), "amount": 1 + n % 9}
        for n in range(2000)
    ]
    expected = {str(account): 10000 for account in range(400)}
    for order in orders:
        expected[order["from"]] -= order["amount"]
        expected[order["to"]] += order["amount"]

    def done(where="true"):
        return database.value(f"SELECT count(*) FROM leasehold.done WHERE {where}")

    steady = rig.start(config, env=env)
    rig.amqp.publish_all(rig.queue, orders + orders[::10], type="transfer")
    for _ in range(3):
        with rig.start(config, env=env) as doomed:
            wait_for("some work", lambda: doomed.settled("done") >= 20 or done() == 2000)
    wait_for("all", lambda: done("expires_at IS NOT NULL") == 2000, timeout=200, every=0.5)
    balances = dict(database.sql("SELECT * FROM accounts WHERE name NOT IN ('ada', 'bob')"))
    assert balances == expected
    assert rig.amqp.depth(rig.dead_queue) == 0
    order = json.dumps({"id": "last", "from": "ada", "to": "bob", "amount": 5})
    assert rig.cli_json("enqueue", "transfer", order, "--wait") == [95]
    steady.wait_log("receipt for last")

    wait_for("no copy", lambda: not rig.amqp.depth(rig.queue) and not steady.metric("held_bytes"))
    database.sql("UPDATE leasehold.done SET expires_at = now()")
    tables = " + ".join(f"(SELECT count(*) FROM leasehold.{t})" for t in ("keys", "claims", "done"))
    wait_for("the tables to be empty", lambda: database.value(f"SELECT {tables}") == 0, every=0.5)
