"""The last release gives way to this build under load, and every transfer is applied once."""

import os
import sys
from pathlib import Path

from rig import ROOT, Rig, wait_for
from rig.postgres import Database, Postgres

TRANSFERS = 1500
HANDLER = ROOT / "tests/chaos/ledger/handler.py"
TABLES = """
CREATE TABLE accounts AS SELECT n::text AS name, 10000 AS balance FROM generate_series(0, 99) n;
CREATE TABLE entries (id text, began float);
CREATE TABLE receipts (id text);
"""


def test_a_rolling_upgrade_of_the_schema_loses_and_doubles_nothing(
    rig: Rig, postgres: Postgres
) -> None:
    released, database = Path(os.environ["LEASEHOLD_RELEASED_BIN"]), Database(postgres)
    database.install(released)
    database.sql(TABLES)
    command = [sys.executable, str(HANDLER), database.url, str(rig.folder)]
    job = rig.job(handler={"command": command, "in_flight": 8}, database="main")
    accounts = ["${payload.from}", "${payload.to}"]
    rig.config(
        databases={"main": {"url": database.owner_url}},
        locks={"lease": "2s"},
        jobs={
            "work": None,
            "transfer": job | {"type": "transfer", "id": "${payload.id}", "write": accounts},
            "receipt": job | {"type": "receipt", "id": "${payload}"},
        },
    )
    ids = [f"t-{number}" for number in range(TRANSFERS)]
    expected = {str(account): 10000 for account in range(100)}
    orders = []
    for number, id in enumerate(ids):
        payer, payee, amount = str(number % 50), str(50 + number * 7 % 50), 1 + number % 9
        orders.append({"id": id, "from": payer, "to": payee, "amount": amount, "stall": 0})
        expected[payer] -= amount
        expected[payee] += amount

    def listed(table: str) -> list[str]:
        return sorted(id for (id,) in database.sql(f"SELECT id FROM {table}"))

    old = [rig.start(binary=released) for _ in range(2)]
    rig.amqp.publish_all(rig.queue, orders + orders[::10], type="transfer")
    wait_for("some work", lambda: len(listed("entries")) >= 50)
    new = rig.start()
    assert len(listed("entries")) < TRANSFERS
    old[0].kill()
    old[1].stop()

    wait_for("all", lambda: len(set(listed("receipts"))) == TRANSFERS, timeout=120, every=0.5)
    wait_for("no copy", lambda: not rig.amqp.depth(rig.queue) and not new.metric("held_bytes"))
    assert listed("entries") == listed("receipts") == sorted(ids)
    assert dict(database.sql("SELECT * FROM accounts")) == expected
    assert rig.amqp.depth(rig.dead_queue) == 0
