"""Writes the config that `leasehold init` saves for a framework's tasks."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

from leasehold._password_files import save_password

FORMATS = ["toml", "yaml"]


class Key(NamedTuple):
    """One line, below its comment. It is left out if its value is None."""

    name: str
    value: Any
    comment: str = ""


class Table(NamedTuple):
    path: tuple[str, ...]
    keys: list[Key]
    comment: str = ""


class AmqpNode(NamedTuple):
    is_secure: bool
    user: str
    password: str
    host: str
    port: int
    vhost: str


def url_without_password(scheme: str, user: str | None, host: str, port: int, path: str) -> str:
    login = f"{quote(user, safe='')}@" if user else ""
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{login}{host}:{port}/{quote(path, safe='')}"


def password_key(server: str, password: str | None) -> Key:
    variable = f"LEASEHOLD__{server.upper()}__PASSWORD_FILE"
    hint = f"Git ignores this file. On another machine, name that machine's in {variable}."
    return Key("password_file", save_password(server, password) if password else None, hint)


def amqp_table(nodes: list[AmqpNode], tls: dict[str, str] | None = None) -> Table:
    first = nodes[0]
    # RabbitMQ's default login is no secret, and is what a URL with no login means.
    is_guest = (first.user, first.password) == ("guest", "guest")
    urls = []
    for node in nodes:
        if node.password != first.password:
            print(f"Left out {node.host}:{node.port}, which has another password", file=sys.stderr)
            continue
        scheme = "amqps" if node.is_secure else "amqp"
        user = None if is_guest and node.user == "guest" else node.user
        urls.append(url_without_password(scheme, user, node.host, node.port, node.vhost))
    keys = [
        Key("url", urls[0] if len(urls) == 1 else urls),
        password_key("amqp", None if is_guest else first.password),
        Key("tls", tls or None),
    ]
    return Table(("amqp",), keys)


def shutdown_table(drain: str) -> Table:
    about = "A task that is still running this long after a SIGTERM is stopped, and runs again."
    return Table(("shutdown",), [Key("drain", drain, about)])


def queue_table(queue: str, type_from: str | None, *more: Key) -> Table:
    declare = Key("declare", False, "The handler declares it, with the app's own arguments.")
    return Table(("queues", queue), [Key("type_from", type_from), declare, *more])


class JobNames:
    """Short job names that a variable can reach, no two alike."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self._endings = Counter(task.rpartition(".")[2] for task in tasks)
        self._taken: set[str] = set()

    def of_task(self, task: str) -> str:
        ending = task.rpartition(".")[2]
        return self.like(ending if self._endings[ending] == 1 else task)

    def like(self, text: str) -> str:
        name = base = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:150] or "job"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{base}_{number}"
        self._taken.add(name)
        return name


def render(tables: list[Table], format: str, page: str) -> str:
    lines = [f"# Written by `leasehold init`. docs/{page} explains it."]
    section = None
    for path, keys, comment in tables:
        lines.append("")
        if format == "toml":
            indent, equals = "", " = "
            lines += _comment(comment, "")
            lines.append(f"[{'.'.join(_name(name) for name in path)}]")
        else:
            indent, equals = "  " * len(path), ": "
            if len(path) > 1 and path[0] != section:
                lines.append(f"{path[0]}:")
            lines += _comment(comment, indent[2:])
            lines.append(f"{indent[2:]}{_name(path[-1])}:")
        section = path[0]
        for key in keys:
            if key.value is not None:
                lines += _comment(key.comment, indent)
                lines.append(f"{indent}{key.name}{equals}{_value(key.value, equals)}")
    return "\n".join(lines) + "\n"


def _comment(text: str, indent: str) -> list[str]:
    return [f"{indent}# {line}" for line in text.splitlines()]


def _name(name: str) -> str:
    # To YAML, a bare `true`, `null` or `42` is not text.
    is_bare = re.fullmatch(r"[a-z][a-z0-9_]*", name) and name not in ("true", "false", "null")
    return name if is_bare else _value(name, "")


def _value(value: object, equals: str) -> str:
    """Both formats take JSON's text, numbers and lists."""
    if isinstance(value, dict):
        pairs = (f"{name}{equals}{_value(inner, equals)}" for name, inner in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)
