"""A fault that cuts a relay off between its publish and its delete, as chance seldom would."""

import time
from contextlib import suppress

import psycopg

from chaos.replica import Faults
from rig import Proxy, wait_for

# A delete from the outbox waits while the fault holds this lock.
TRIGGER = """
CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql
AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN OLD; END';
CREATE TRIGGER hold_up BEFORE DELETE ON leasehold.outbox FOR EACH ROW EXECUTE FUNCTION hold_up();
"""
HELD_UP = "SELECT application_name, pid FROM pg_stat_activity WHERE wait_event = 'advisory'"
# The seconds for which the fault waits for a round, and for which a round has its lease.
AIM, ROUND_LEASE = 3, 4


def relay_faults(admin_url: str, links: dict[str, Proxy]) -> Faults:
    """`links` has each replica's link to PostgreSQL, by the name that its connections have."""

    def cut_off(seconds: float) -> None:
        link = None
        with (
            suppress(psycopg.OperationalError, TimeoutError),
            psycopg.connect(admin_url, autocommit=True) as admin,
        ):
            admin.execute("SELECT pg_advisory_lock(1)")
            name, pid = wait_for("a round", lambda: admin.execute(HELD_UP).fetchone(), AIM)
            link = links[name]
            link.refuse()
            admin.execute("SELECT pg_terminate_backend(%s)", [pid])
        if link:
            time.sleep(ROUND_LEASE + seconds)
            link.restore()

    return {"relay: cut off between its publish and its delete": cut_off}
