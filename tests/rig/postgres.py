"""A private PostgreSQL on loopback, and databases in it with the manual's roles."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import Signals
from typing import Any

import psycopg

from rig.ports import LOOPBACK
from rig.servers import Server
from rig.waiting import wait_for

GRANTS = """
GRANT USAGE ON SCHEMA leasehold TO app;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA leasehold TO app;
"""


class Unprivileged(Server):
    """A server that refuses to run as root. Its files are where another user can reach them."""

    user = "nobody" if os.geteuid() == 0 else None

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = Path(tempfile.mkdtemp(prefix="leasehold-postgres-"))
        self._give_away(self.folder)

    def write(self, name: str, text: str) -> Path:
        """A file that only the server can read."""
        file = self.folder / name
        file.write_text(text)
        file.chmod(0o600)
        self._give_away(file)
        return file

    def _give_away(self, path: Path) -> None:
        if self.user:
            shutil.chown(path, self.user)

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)


class Postgres(Unprivileged):
    """It trusts every role on loopback. `settings` are read at each start."""

    def __init__(self, folder: Path, **settings: object) -> None:
        super().__init__(folder)
        self.settings = {"listen_addresses": LOOPBACK, "unix_socket_directories": "", **settings}
        command = self._command_for_data().split()
        made = subprocess.run(
            command, cwd=self.folder, user=self.user, capture_output=True, text=True
        )
        if made.returncode != 0:
            raise RuntimeError(f"{command[0]} failed:\n{made.stderr}")

    def _command_for_data(self) -> str:
        return "initdb --no-sync --auth=trust --username=postgres --encoding=UTF8 --locale=C data"

    def url(self, database: str = "postgres", role: str = "postgres") -> str:
        return f"postgres://{role}@{LOOPBACK}:{self.port}/{database}"

    def command(self) -> list[str]:
        settings = (f"--{name}={value}" for name, value in self.settings.items())
        return ["postgres", "-D", "data", "-p", str(self.port), *settings]

    def is_ready(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
            return True
        return False

    def stop(self) -> None:
        """An orderly shutdown, which does not wait for clients."""
        self._end(Signals.SIGINT)

    def kill(self) -> None:
        """A crash: every process exits at once, and the next start replays the log."""
        self._end(Signals.SIGQUIT)


class Standby(Postgres):
    """A copy of `primary` that follows it, until it is promoted."""

    def __init__(self, folder: Path, primary: Postgres) -> None:
        self._primary = primary
        super().__init__(folder)

    def _command_for_data(self) -> str:
        options = "--no-sync --checkpoint=fast --write-recovery-conf --pgdata=data"
        return f"pg_basebackup {options} --dbname={self._primary.url()}"

    def wait_caught_up(self) -> None:
        with psycopg.connect(self._primary.url()) as primary, psycopg.connect(self.url()) as own:
            [[written]] = primary.execute("SELECT pg_current_wal_flush_lsn()")
            has_it = "SELECT WHERE pg_last_wal_replay_lsn() >= %s::pg_lsn"
            wait_for("the standby", lambda: own.execute(has_it, [written]).rowcount)

    def promote(self) -> None:
        with psycopg.connect(self.url(), autocommit=True) as admin:
            admin.execute("SELECT pg_promote()")


class PgBouncer(Unprivileged):
    """In transaction mode, with fewer connections to the server than it has clients."""

    def __init__(self, folder: Path, server_port: int) -> None:
        super().__init__(folder)
        self.write("users", '"app" ""\n"owner" ""\n')
        self.write(
            "pgbouncer.ini",
            f"[databases]\n* = host={LOOPBACK} port={server_port}\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n",
        )

    def command(self) -> list[str]:
        return ["pgbouncer", "pgbouncer.ini"]


class Database:
    """A new database. `owner` may create in it, and `app` has only what it is granted."""

    def __init__(self, server: Postgres) -> None:
        self.server, self.name = server, f"shop_{secrets.token_hex(4)}"
        self.url, self.owner_url = server.url(self.name, "app"), server.url(self.name, "owner")
        with psycopg.connect(server.url(), autocommit=True) as admin:
            for role in ("owner", "app"):
                with suppress(psycopg.errors.DuplicateObject):
                    admin.execute(f"CREATE ROLE {role} LOGIN")
            admin.execute(f"CREATE DATABASE {self.name} OWNER owner")
        self.sql("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO app")

    def install(self, binary: Path) -> None:
        """Runs the SQL of `database migrate --print`, and the manual's grants."""
        self.sql(subprocess.check_output([binary, "database", "migrate", "--print"], text=True))
        self.sql(GRANTS)

    def sql(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Runs as the owner, on a connection of its own."""
        with psycopg.connect(self.owner_url) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def value(self, statement: str, *parameters: object) -> Any:
        return self.sql(statement, *parameters)[0][0]

    @contextmanager
    def transaction(self, isolation: str = "READ COMMITTED") -> Iterator[psycopg.Connection[Any]]:
        """As `app`. It commits at the end of the block."""
        with psycopg.connect(self.url) as connection:
            connection.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
            yield connection
