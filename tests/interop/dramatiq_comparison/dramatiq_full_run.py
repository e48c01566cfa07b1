"""One worker's life, with the default options and with all of Dramatiq's middleware."""

import math
import urllib.request
from collections import Counter
from contextlib import suppress

import dramatiq
from dramatiq.results import ResultFailure, ResultMissing
from dramatiq.results.backends import RedisBackend
from dramatiq_lists import FIELDS, HOOKS
from dramatiq_probes import UNCOUNTED, Probe, probes
from dramatiq_session import Session
from prometheus_client.parser import text_string_to_metric_families

from rig import free_port, wait_for
from rig.ports import is_listening
from rig.waiting import PATIENCE

PROCESSES = 2
WAITS = ["waits_for", "the shutdown"]
NOTIFY = {"notify_shutdown": True, "max_retries": 0}
AT_SHUTDOWN = {
    "actor runs at shutdown": Probe("", WAITS),
    "actor option notify_shutdown": Probe("", WAITS, "with_notify_shutdown"),
    "message option notify_shutdown": Probe("", WAITS, options=NOTIFY),
}


def full_run(worker):
    """Returns what was seen for each probe."""
    project, rig, port = worker.project, worker.project.rig, free_port()
    other_queue, new_queue = _new_queue(rig, "other"), _new_queue(rig, "new")
    project.env |= {
        "APP_OTHER_QUEUE": other_queue,
        "dramatiq_prom_db": str(rig.folder / "prometheus"),
        "dramatiq_prom_host": "127.0.0.1",
        "dramatiq_prom_port": str(port),
    }
    session = Session(worker, dramatiq.JSONEncoder())
    worker.start(["compared.full_broker", "compared.full_actors"], PROCESSES)
    session.wait_for(PROCESSES, "hook", hook="after_worker_boot")
    for queue in (rig.queue, other_queue):
        wait_for("a consumer", lambda queue=queue: rig.amqp.consumers(queue))

    messages = probes(rig.queue, other_queue, new_queue)
    for name, probe in messages.items():
        session.send(name, probe)
    session.settle()
    seen = {name: _message(session, name, probe) for name, probe in messages.items()}
    seen["Prometheus"] = wait_for("Prometheus's server", lambda: _scrape(port))
    seen["logs"] = sorted({event["text"] for event in session.events("log")})
    seen["Sentry's events"] = _sentry_events(session)
    session.wait_for(1, "fork")
    seen |= _shut_down(session)
    wait_for("Prometheus's server to end", lambda: not is_listening(port))
    return seen | _whole_life(session)


def _new_queue(rig, name):
    for suffix in (".DQ", ".XQ"):
        rig.new_queue(name + suffix)
    return rig.new_queue(name)


def _message(session, name, probe):
    stories = session.stories(name)
    seen = {
        "stories": stories,
        "runs": sum(step.startswith("runs") for steps in stories for step in steps),
        "dead letters": session.dead_letters[name],
    }
    message = probe.message(name, session.rig.queue)
    if message.keys() == set(FIELDS):
        seen |= _result(session, dramatiq.Message(**message))
    return seen


def _result(session, message):
    prefix = session.worker.project.env["APP_PREFIX"]
    backend = RedisBackend(url=session.rig.redis_url, namespace=prefix)
    # The time is rounded up to ten minutes, as it has begun to run out.
    minutes = 10 * math.ceil(session.rig.redis.ttl(backend.build_message_key(message)) / 600)
    try:
        result = backend.get_result(message)
    except ResultMissing:
        result = "missing"
    except ResultFailure as failure:
        result = str(failure)
    return {"result": result, "kept for minutes": minutes}


def _scrape(port):
    """The counts for each actor. The gauge of delayed messages depends on who gets a message."""
    counts = Counter()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}", timeout=PATIENCE) as page:
        for family in text_string_to_metric_families(page.read().decode()):
            for sample in family.samples:
                if sample.name.endswith(("_total", "_count", "dramatiq_messages_inprogress")):
                    counts[f"{sample.name} {sample.labels['actor_name']}"] += sample.value
    return {name: count for name, count in counts.items() if UNCOUNTED not in name}


def _sentry_events(session):
    def summary(event):
        error = event.get("exception", {}).get("values", [{}])[-1]
        message_id = event.get("extra", {}).get("dramatiq_message_id")
        mechanism = error.get("mechanism", {}).get("type")
        return f"{message_id}: {event.get('transaction')} {error.get('type')} {mechanism}"

    return dict(Counter(summary(event["payload"]) for event in session.events("sentry event")))


def _shut_down(session):
    for name, probe in AT_SHUTDOWN.items():
        session.send(name, probe)
    session.wait_for(len(AT_SHUTDOWN), "waiting", file="the shutdown")
    session.worker.begin_to_stop(lambda: len(session.events("notified")) == PROCESSES)
    # The actors that have asked for it are interrupted while they still wait.
    for name in AT_SHUTDOWN:
        if "notify_shutdown" in name:
            session.wait_for(1, "story", probe=name)
    (session.rig.folder / "the shutdown").touch()
    seen = {"exit code": session.worker.process.wait(PATIENCE)}
    for name in AT_SHUTDOWN:
        [steps] = session.stories(name)
        seen[name] = "is interrupted" if "exception=Shutdown" in str(steps) else "finishes"
    return seen


def _whole_life(session):
    hooks, output = session.events("hook"), session.worker.output()
    called = {event["hook"] for event in hooks}
    called |= {step.split()[0] for story in session.events("story") for step in story["steps"]}
    forks = session.events("fork")
    spans = (span for event in session.events("sentry span") for span in event["payload"]["items"])
    lines = ["prints", "prints to stderr", "logs at INFO", "logs at DEBUG"]
    return {
        **{f"hook {hook}": "called" if hook in called else "not called" for hook in HOOKS},
        "order of hooks": [_order(hooks, pid) for pid in {event["pid"] for event in hooks}],
        "middleware": session.events("middleware")[0]["names"],
        "forks": [fork["name"] for fork in forks],
        "slow shutdown hook": "finishes" if session.events("ended slowly") else "is killed",
        "output": [line for line in lines if f"a line that an actor {line}" in output],
        "Sentry's spans": dict(
            Counter(span["name"] for span in spans if span["name"] != UNCOUNTED)
        ),
        "dead letters' queue": session.dead_queue.removeprefix(session.rig.queue),
    }


def _order(hooks, pid):
    """The main thread's hooks in order, and for each other thread's the phase in which it came."""
    main, others, phase = [], Counter(), None
    for event in hooks:
        hook, facts = event["hook"], event["facts"]
        if event["pid"] != pid:
            continue
        if facts["is_main_thread"]:
            main.append(f"{hook} {facts}")
            # Threads start at any time before or after this hook.
            phase = phase if hook == "after_worker_boot" else hook
        elif "worker_thread" in hook:
            others[f"{hook} {facts} follows {phase}"] += 1
    return {"main thread": main, "worker threads": dict(others)}
