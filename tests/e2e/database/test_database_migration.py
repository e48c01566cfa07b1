"""Version 1 of the schema is upgraded with its rows and its grants.

The fixture is the SQL of the release that had version 1, and the rows that its daemon left.
Their digests depend on the names of the namespace and its queue, so those are fixed.
"""

import subprocess
from pathlib import Path

import psycopg
import pytest

from rig import BINARY, Rig, wait_for
from rig.postgres import GRANTS, Database
from test_database import claim_of, commit, configure, send

FIXTURE = Path(__file__).parents[2] / "fixtures" / "schema-1.sql"
DONE = (
    "SELECT job, name, idempotency_key, {}, committed_at, expires_at FROM leasehold.done ORDER BY 1"
)

pytestmark = pytest.mark.xdist_group("schema-1")


@pytest.fixture
def old(rig: Rig, postgres):
    rig.namespace = "schema-1"
    rig.queue = rig.new_queue("work")
    database = Database(postgres)
    database.sql(FIXTURE.read_text())
    database.sql(GRANTS)
    return database


def script():
    return subprocess.check_output([BINARY, "database", "migrate", "--print"], text=True)


def migrate_as(role):
    def migrate(rig: Rig, database):
        url = {"LEASEHOLD__DATABASES__MAIN__URL": database.server.url(database.name, role)}
        assert "now has version 2" in rig.cli("database", "migrate", "main", env=url).stderr

    return migrate


def run_the_script_twice(_, database):
    database.sql(script())
    database.sql(script())


@pytest.mark.parametrize(
    "migrate",
    [migrate_as("owner"), migrate_as("postgres"), run_the_script_twice],
    ids=["owner", "superuser", "print"],
)
def test_jobs_wait_for_the_upgrade_and_then_every_row_and_grant_counts(rig: Rig, old, migrate):
    done = old.sql(DONE.format("outputs"))
    daemon = rig.start(configure(rig, old), ready=False)
    advice = (
        "has version 1 of the schema leasehold, which is older than this program; "
        "as the role that owns the schema, run: leasehold database migrate main"
    )
    wait_for("the advice", lambda: advice in daemon.get("/readyz")[1])

    migrate(rig, old)
    daemon.wait_ready()
    assert old.sql(DONE.format("version_1_outputs")) == done
    assert rig.cli_json("result", "work", "confirmed") == [5]
    commit(old, old.value("SELECT job || '.' || token FROM leasehold.claims"))
    for name in ("confirmed", "unconfirmed", "claimed", "new"):
        send(rig, name, write=[name])
    commit(old, claim_of(rig, "new"))
    rig.handler.open("new")

    daemon.wait_settled("duplicate", 3)
    daemon.wait_settled("done", 2)
    assert sorted(run.name for run in rig.handler.started()) == ["new", "receipt"]
    assert daemon.stop() == 0
    assert old.value("SELECT count(*) FROM leasehold.receipts") == 0


def test_a_daemon_whose_role_owns_the_schema_upgrades_it_to_what_a_new_one_is(
    rig: Rig, old, database
):
    config = configure(rig, old)
    config["databases"]["main"]["url"] = old.owner_url
    for daemon in [rig.start(config, ready=False) for _ in range(2)]:
        daemon.wait_ready()

    def dump(of):
        command = ["pg_dump", "--schema-only", "--schema=leasehold", of.owner_url]
        lines = subprocess.check_output(command, text=True).splitlines()
        # Some versions put a random key on lines that begin with a backslash.
        return [line for line in lines if not line.startswith("\\")]

    assert dump(old) == dump(database)
    public = "SELECT proname FROM pg_proc WHERE has_function_privilege('public', oid, 'EXECUTE')"
    assert old.sql(f"{public} AND pronamespace = 'leasehold'::regnamespace") == []


def test_a_role_that_may_only_commit_keeps_that_right_and_gets_no_other(old):
    old.sql("REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA leasehold FROM app")
    old.sql("GRANT EXECUTE ON FUNCTION leasehold.commit TO app")
    old.sql(script())

    commit(old, old.value("SELECT job || '.' || token FROM leasehold.claims"), {"result": 1})
    allowed = "SELECT proname FROM pg_proc WHERE has_function_privilege('app', oid, 'EXECUTE')"
    assert old.sql(f"{allowed} AND pronamespace = 'leasehold'::regnamespace") == [("commit",)]


def test_the_script_refuses_a_later_version(database):
    database.sql(
        "CREATE OR REPLACE FUNCTION leasehold.version() RETURNS int LANGUAGE sql AS 'SELECT 3'"
    )
    with pytest.raises(psycopg.Error, match="later version"):
        database.sql(script())
