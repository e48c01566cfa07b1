"""One worker's life with one thread, with the command's options, and with little middleware."""

import datetime
import os
import re
import subprocess
import sys

import dramatiq
from dramatiq_lists import FLAGS
from dramatiq_probes import Probe
from dramatiq_session import Session

from rig import wait_for
from rig.waiting import PATIENCE

OPTIONS = [
    "--path=elsewhere",
    "--log-file=worker.log",
    "--verbose",
    "--fork-function=compared.forks:of_the_command",
]


def bare_run(worker):
    """Returns what was seen for each probe."""
    rig = worker.project.rig
    (rig.folder / "elsewhere").mkdir()
    (rig.folder / "elsewhere/on_the_path.py").write_text("print('found on the path')")
    session = Session(worker, dramatiq.PickleEncoder())
    # Only messages that wait in the broker can overtake one another there.
    dead_letters = {"dead_letter_exchange": "", "dead_letter_routing_key": f"{rig.queue}.XQ"}
    rig.amqp.declare(rig.queue, "classic", max_priority=5, **dead_letters)
    for name, priority in {"low": 1, "high": 5}.items():
        session.send(name, Probe("", [], "idle", {"broker_priority": priority}), priority=priority)
    worker.start(["compared.bare"], processes=1, threads=1, flags=OPTIONS)
    session.settle()
    seen = {"message option broker_priority": _order_of(session, "low", "high")}
    return seen | _messages(session) | _options(session) | _deaths(session) | _command(session)


def _order_of(session, *names):
    return [story["probe"] for story in session.events("story") if story["probe"] in names]


def _messages(session):
    session.send("gathers", Probe("", [2], "lets_messages_gather"))
    session.wait_for(1, "gathering")
    for name in ("idle", "urgent"):
        session.send(name, Probe("", [], name))
    session.settle()
    for name, probe in {
        "pickle": Probe("", ["shows", b"\xff", {1}, datetime.date(2000, 1, 1)]),
        "no retries": Probe("", ["raises"]),
        "throws": Probe("", ["raises"], options={"throws": ValueError}),
        "writes": Probe("", ["writes"]),
        "pauses": Probe("", [], "pauses_the_worker"),
    }.items():
        session.send(name, probe)
    session.settle()
    return {
        "actor option priority": _order_of(session, "idle", "urgent"),
        "value, pickled": session.stories("pickle"),
        # It holds a class, which JSON cannot. With no Retries, it only lowers the log's level.
        "message option throws": "with expected exception ValueError" in _log(session),
        "raises with no Retries": _end_of(session, "no retries"),
        "middleware pauses the worker": session.stories("pauses")[0][1],
    }


def _end_of(session, name):
    return [session.events("story", probe=name)[0]["last"], session.dead_letters[name]]


def _log(session):
    """Dramatiq's main process copies lines to the file in order, but a little late."""
    file = session.rig.folder / "worker.log"
    wait_for("the log", lambda: "a line that an actor logs at INFO" in file.read_text())
    return file.read_text()


def _options(session):
    session.wait_for(1, "fork")
    log = _log(session)
    return {
        "--threads": session.events("hook", hook="after_worker_boot")[0]["facts"]["threads"],
        "--path": "found on the path" in log,
        "--log-file": bool(re.search(r"\[PID \d+\] .* \[app\] \[INFO\] a line", log)),
        "--verbose": "logs at DEBUG" in log,
        "--fork-function": [fork["name"] for fork in session.events("fork")],
    }


def _deaths(session):
    session.send("blocks", Probe("", [], "blocks"))
    session.settle()
    was_stopped = "runs again" in session.stories("blocks")[0]
    session.send("dies", Probe("", [], "dies"))
    process = session.worker.process
    wait_for("either end", lambda: session.events("survived") or process.poll() is not None)
    return {
        "blocks past its time limit": "is killed and runs again" if was_stopped else "goes on",
        "kills its process": "runs again" if process.poll() is None else "ends the worker",
    }


def _command(session):
    """Tries the options that need no broker, and reads the others from the command's help."""

    def run(*words):
        return subprocess.run(
            [sys.executable, "-m", session.worker.module, *words],
            cwd=session.rig.folder,
            env=os.environ | session.worker.project.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        ).stdout

    run("compared.logging_only", "--skip-logging")
    listed = set(re.findall(r"(?<![\w-])--?[\w-]+", run("--help")))
    return {
        **{f"has {flag}": listed.issuperset(spellings) for flag, spellings in FLAGS.items()},
        "--help": bool(listed),
        "--version": run("--version").strip(),
        "--skip-logging": session.events("logging")[0]["handlers"],
    }
