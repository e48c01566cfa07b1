"""The database examples that need Django and Node, and a database behind PgBouncer."""

import os
import subprocess
import sys

import pytest

from rig import ROOT, Rig, free_port, published, wait_for
from rig.ports import LOOPBACK
from rig.postgres import GRANTS, Database, PgBouncer


def example(rig: Rig, database: Database, name: str):
    database.sql((ROOT / "examples/postgres/accounts.sql").read_text())
    config = published.example(rig, name)
    config["databases"]["main"]["url"] = database.url
    return config


def check_transfers(rig: Rig, database: Database, daemon, count: int):
    """Each is sent twice, and Redis forgets them in between."""
    there, back = {"from": "ada", "to": "bob"}, {"from": "bob", "to": "ada"}
    orders = [{"id": n, "amount": 1, **(back if n % 2 else there)} for n in range(count)]
    orders.append({"id": "last", "amount": 7, **there})
    rig.amqp.publish_all(rig.queue, [*orders, {"id": "greedy", "amount": 900, **there}])
    wait_for("the transfers", lambda: daemon.settled("done") == len(orders), timeout=120)
    rig.redis.delete(*rig.redis.keys(f"{{{rig.namespace}}}:records:*"))
    rig.amqp.publish_all(rig.queue, orders)
    daemon.wait_settled("duplicate", len(orders))

    assert dict(database.sql("SELECT * FROM accounts")) == {"ada": 93, "bob": 107}
    assert [letter.payload["id"] for letter in rig.amqp.take(rig.dead_queue)] == ["greedy"]
    assert daemon.settled("retried") == 0


@pytest.mark.parametrize("is_pooled", [False, True])
def test_the_django_example_applies_each_transfer_once(rig, postgres, is_pooled):
    database, port = Database(postgres), postgres.port
    config = example(rig, database, "postgres-django")
    if is_pooled:
        port = rig.run_server(PgBouncer(rig.folder / "pgbouncer", port)).port
    url = config["databases"]["main"]["url"] = database.url.replace(f":{postgres.port}", f":{port}")
    as_owner = {"LEASEHOLD__DATABASES__MAIN__URL": url.replace("app@", "owner@")}
    rig.cli("database", "migrate", "main", env=as_owner)
    database.sql(GRANTS)
    config["jobs"]["transfer"]["handler"]["command"][0] = sys.executable
    env = {"PGHOST": LOOPBACK, "PGPORT": str(port), "PGUSER": "app", "PGDATABASE": database.name}

    check_transfers(rig, database, rig.start(config, env=env), 300 if is_pooled else 20)


def test_the_node_example_applies_each_transfer_once(rig, database):
    config, port = example(rig, database, "postgres-node"), str(free_port())
    handler = config["jobs"]["transfer"]["handler"]
    handler["url"] = handler["url"].replace("8080", port)
    subprocess.run(["npm", "install", "--silent", "--no-audit"], cwd=rig.folder, check=True)
    env = os.environ | {"DATABASE_URL": database.url}
    with subprocess.Popen(["node", "endpoint.mjs", port], cwd=rig.folder, env=env) as endpoint:
        try:
            check_transfers(rig, database, rig.start(config), 20)
        finally:
            endpoint.kill()
