"""`job`, `delayed`, what `cancel` reports, and the line for each settled job."""

import json
import signal
import time
from datetime import datetime

from rig import Rig, free_port, wait_for, wait_for_count

KEYED = {"write": ["${payload.key}"]}


def found(rig: Rig, job_id: str) -> list[dict]:
    return rig.cli_json("job", "work", job_id, "--json", expect=None)[0]["found"]


def delayed(rig: Rig, *filters: str) -> list[dict]:
    return rig.cli_json("delayed", "list", rig.queue, "--json", *filters)


def test_a_job_is_found_wherever_it_is(rig: Rig):
    job = rig.job(id="${payload.id}", retry={"delay": "1h", "max_delay": "1h"}, **KEYED)
    daemon = rig.start(rig.config(jobs={"work": job}))
    began = time.time()
    rig.publish({"id": "done", "key": "a", "sleep": 1, "reply": {"result": 2**64 + 1}})
    rig.publish({"id": "dead", "key": "b", "reply": {"outcome": "reject", "error": "no"}})
    rig.publish({"id": "later", "key": "c", "fail": 1})
    rig.publish({"id": "holder", "key": "d", "gate": "never"})
    # More than a replica's report names.
    rig.amqp.publish_all(rig.queue, [{"id": f"w{n}", "key": "d"} for n in range(25)])
    rig.cli("cancel", "work", "unwanted")
    for outcome in ("done", "dead", "retried"):
        daemon.wait_settled(outcome)
    daemon.wait_metric("jobs_waiting", 25)

    [done], [dead], [later] = (found(rig, name) for name in ("done", "dead ", "later"))
    [holder], [waiter], [cancelled] = (found(rig, name) for name in ("holder", "w24", "unwanted"))

    assert (done["state"], done["result"]) == ("done", 2**64 + 1)
    assert began + 1 <= datetime.fromisoformat(done["at"]).timestamp() <= time.time()
    assert (dead["state"], dead["reason"], dead["error"]) == ("dead", "rejected", "no")
    assert (later["state"], later["attempts"], later["error"]) == ("delayed", 1, "failed attempt 1")
    assert datetime.fromisoformat(later["at"]).timestamp() >= began + 1800
    assert holder["state"] == "running"
    assert holder["replica"].endswith(f"/{daemon.process.pid}")
    assert waiter["behind"] == [{"key": "d", "job": "work", "id": "holder", "halted": False}]
    assert cancelled["state"] == "cancelled"
    assert 'for "d" behind work "holder"' in rig.cli("job", "work", "w24").stdout
    assert "was not seen" in rig.cli("job", "work", "other", expect=1).stderr
    [line] = rig.cli_json("lock", "list", "d", "--all", "--json")
    assert [each["id"] for each in line["waiters"]] == [f"w{n}" for n in range(25)]


def test_a_job_of_an_ordered_queue_is_found_behind_a_halt_and_run_from_its_delay(rig: Rig):
    job = rig.job(retry={"delay": "1h", "max_delay": "1h"}, **KEYED)
    daemon = rig.start(rig.config(jobs={"work": job}, queues={rig.queue: {"ordered": True}}))
    rig.publish({"key": "a", "reply": {"outcome": "reject"}}, message_id="root")
    rig.publish({"key": "a"}, message_id="held")
    rig.publish({"key": "b", "fail": 1}, message_id="retrying")
    rig.publish({"key": "b"}, message_id="next")
    daemon.wait_settled("dead")
    daemon.wait_settled("retried")

    [held] = wait_for("its place", lambda: found(rig, "held"))
    rig.cli("delayed", "run", rig.queue)

    assert held["behind"] == [{"key": "a", "job": "work", "id": "root", "halted": True}]
    daemon.wait_settled("done", 2)
    on_b = [run.job["id"] for run in rig.handler.started() if run.job["payload"]["key"] == "b"]
    assert on_b == ["retrying", "retrying", "next"]


def test_what_could_not_be_searched_is_named(rig: Rig):
    daemon = rig.start()
    rig.publish({"reply": {"outcome": "reject"}}, message_id="dead")
    daemon.wait_settled("dead")
    rig.config(redis={"url": f"redis://127.0.0.1:{free_port()}"})

    shown = rig.cli("job", "work", "dead")

    assert shown.stdout.startswith("dead ")
    assert "Not searched: running" in shown.stderr


def test_cancel_says_what_really_happened(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(**KEYED)}))
    rig.publish({"key": "a"}, message_id="done")
    rig.publish({"key": "b", "gate": "never"}, message_id="running")
    rig.publish({"key": "b"}, message_id="waiting")
    daemon.wait_settled("done")
    rig.handler.wait_started(2)
    daemon.wait_metric("jobs_waiting", 1)

    def cancel(*arguments: str) -> str:
        return rig.cli("cancel", "work", *arguments).stderr

    assert "was already done" in cancel("done")
    assert "was not stopped" in cancel("unknown")
    assert "was waiting" in cancel("waiting")
    assert '"running" was running on' in cancel("running ")
    daemon.wait_settled("cancelled", 2)
    assert "may run again" in cancel("running ", "--undo")


def test_delayed_jobs_are_listed_and_only_the_chosen_run_now_without_redis(rig: Rig):
    job = rig.job(retry={"delay": "1h", "max_delay": "1h"}, run_at="${payload.at}")
    daemon = rig.start(rig.config(jobs={"work": job}, redis=None))
    rig.amqp.publish_all(rig.queue, [{"fail": 1, "n": n} for n in range(1100)])
    rig.publish({"name": "timed", "at": time.time() + 7200}, message_id="timed")
    rig.cli("enqueue", "work", "{}", "--id", "tomorrow", "--delay", "24h")
    daemon.wait_settled("retried", 1100)
    daemon.wait_settled("deferred")

    jobs = delayed(rig)
    groups = rig.cli_json("delayed", "summary", rig.queue, "--json")
    rig.cli("delayed", "run", rig.queue, "--error", "failed attempt")

    assert [job["due_at"] for job in jobs] == sorted(job["due_at"] for job in jobs)
    assert [(it["count"], it["reason"]) for it in groups] == [(1100, "retry"), (2, "scheduled")]
    wait_for_count("second attempts", lambda: daemon.settled("done"), 1100, 120)
    assert delayed(rig) == jobs[-2:]
    assert [job["id"] for job in delayed(rig, "--since", "3h")] == ["tomorrow"]
    rig.cli("delayed", "run", rig.queue, "--id", "timed")
    rig.handler.wait_finished(name="timed")


def test_reading_a_delayed_job_past_the_delivery_limit_neither_loses_nor_hastens_it(rig: Rig):
    daemon = rig.start()
    began = time.time()
    rig.cli("enqueue", "work", "{}", "--id", "late", "--delay", "12800ms")
    with rig.amqp.channel() as channel:
        for _ in range(19):
            if method := channel.basic_get(f"{rig.queue}.delay.12800")[0]:
                channel.basic_reject(method.delivery_tag)

    for _ in range(3):
        delayed(rig)

    daemon.wait_settled("done")
    assert rig.handler.started()[0].started >= began + 12.8


def test_log_jobs_writes_a_line_for_each_settled_delivery(rig: Rig):
    job = rig.job(retry={"delay": "100ms"}, **KEYED)
    quiet = rig.start(rig.config(jobs={"work": job}))
    rig.publish({"key": "a"})
    quiet.wait_settled("done")
    assert quiet.stop() == 0
    daemon = rig.start(rig.config(jobs={"work": job}, log={"jobs": True}))

    rig.publish({"key": "a", "fail": 1, "sleep": 0.1}, message_id="twice")

    done = daemon.wait_log("settled", outcome="done")
    assert (done["job"], done["id"], done["attempt"]) == ("work", "twice", 2)
    assert json.loads(done["write"]) == ["a"]
    assert 100 <= done["ran_ms"] <= done["held_ms"]
    assert daemon.wait_log("settled", outcome="retried")["attempt"] == 1
    assert not quiet.logs("settled")


def test_status_lists_a_replica_once_it_is_ready_and_tells_of_one_that_died(rig: Rig):
    stopped, killed = rig.start(), rig.start()
    [status] = rig.cli_json("status", "--json")
    assert ([it["ready"] for it in status["replicas"]], status["problems"]) == ([True, True], [])

    assert stopped.stop() == 0
    killed.signal(signal.SIGKILL)

    lost = wait_for("the loss", lambda: rig.cli_json("status", "--json")[0]["lost_replicas"])
    assert [it["name"].split("/")[-1] for it in lost] == [str(killed.process.pid)]
    assert "has been silent" in rig.cli("status").stderr
