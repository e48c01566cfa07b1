"""Stopping one of a Node process's jobs, and going on from a checkpoint."""

from collections import Counter

from node_project import dead_error, from_guide, notes, open_gate, shared, wait_notes

from rig import Rig, wait_for
from rig.processes import process_exists
from rig.waiting import holds_for

BYSTANDERS = 200


def test_200_jobs_go_on_undisturbed_while_others_time_out_and_are_cancelled(rig: Rig):
    kinds, job = ("honours", "messy", "hangs"), {"id": "${payload}", "write": ["${payload}"]}
    late = {f"{kind}Late": job | {"timeout": "500ms"} for kind in kinds}
    jobs = dict.fromkeys([*kinds, "bystander"], job) | late
    daemon = rig.start(shared(rig, "functions.mjs", jobs, in_flight=256))
    rig.amqp.publish_all(rig.queue, range(BYSTANDERS), type="bystander")
    for name in kinds:
        rig.publish(name, type=name)
    wait_notes(rig, "started", BYSTANDERS + 3)

    for name in late:
        rig.publish(name, type=name)
    [pid] = {run["pid"] for run in wait_notes(rig, "started", BYSTANDERS + 6)}
    for name in kinds:
        rig.cli("cancel", name, name)

    for name in ("honours", "messy"):
        daemon.wait_settled("cancelled", job_name=name)
        daemon.wait_settled("dead", job_name=f"{name}Late")
    holds_for("the child outlives the 2 s of its hung jobs", lambda: process_exists(pid), 3)
    open_gate(rig, "bystanders")
    daemon.wait_settled("done", BYSTANDERS)
    daemon.wait_settled("cancelled", job_name="hangs")
    daemon.wait_settled("dead", job_name="hangsLate")
    runs = [run for run in notes(rig, "started") if run["name"] == "bystander"]
    assert sorted(int(run["id"]) for run in runs) == list(range(BYSTANDERS))
    assert {(run["attempt"], run["pid"]) for run in runs} == {(1, pid)}
    assert notes(rig, "ended") == [pid] * BYSTANDERS
    assert sorted(notes(rig, "reasons")) == ["cancel", "timeout"]
    assert len(daemon.logs("listener has failed")) == 6


def test_a_hung_jobs_key_is_not_given_to_the_next_job_while_its_code_may_run(rig: Rig):
    keyed = {"write": ["k"], "timeout": "200ms"}
    jobs = {"bystander": {}, "hangs": keyed, "echo": {"write": ["k"]}, "describe": {}}
    daemon = rig.start(shared(rig, "functions.mjs", jobs))
    rig.publish({}, type="bystander")
    rig.publish({}, type="hangs")
    [pid] = {run["pid"] for run in wait_notes(rig, "started", 2)}

    rig.publish({}, type="echo")

    holds_for("the next job waits", lambda: not daemon.settled("done"), 3)
    # A new child takes the jobs that do not need the key.
    rig.cli("enqueue", "describe", "{}", "--wait")
    assert process_exists(pid) and not daemon.settled("done", job_name="echo")
    open_gate(rig, "bystanders")
    daemon.wait_settled("done", job_name="echo")
    assert not process_exists(pid)


def test_a_function_that_returns_because_it_was_stopped_is_not_done(rig: Rig):
    daemon = rig.start(shared(rig, "functions.mjs", {"leaves": {"timeout": "200ms"}}))

    rig.publish({}, type="leaves")

    assert "the job was stopped: timeout" in dead_error(rig)
    assert daemon.settled("done") == 0


def test_a_job_can_wait_for_the_drain(rig: Rig):
    daemon = rig.start(shared(rig, "functions.mjs", {"waitsForDrain": {"id": "${payload}"}}))
    rig.publish("w-1", type="waitsForDrain")
    wait_notes(rig, "started")

    assert daemon.stop() == 0

    assert rig.cli_json("result", "waitsForDrain", "w-1") == [True]


def test_the_guides_export_goes_on_from_its_checkpoint_after_a_drain_and_a_kill(rig: Rig):
    def shown_checkpoint():
        return rig.cli_json("job", "export", "may", "--json")[0].get("checkpoint") or {}

    jobs = {"export": {"id": "${payload.id}", "retry": {"attempts": 3}}}
    shared(rig, "export.mjs", jobs, locks={"lease": "6s"})
    (rig.folder / "export.mjs").write_text(from_guide("js", "// export.mjs"))
    drained = rig.start()
    rig.publish({"id": "may", "rows": 300}, type="export")

    wait_notes(rig, "rows", 101)
    drained.process.terminate()
    drained.wait_unready()
    open_gate(rig, "row-100")
    assert drained.wait_exit() == 0

    killed = rig.start()
    wait_notes(rig, "rows", 201)
    wait_for("the checkpoint to be saved", lambda: shown_checkpoint().get("value") == 200)
    assert shown_checkpoint()["progress"]["done"] == 200
    killed.kill()
    open_gate(rig, "row-200")

    rig.start().wait_settled("done")
    assert Counter(notes(rig, "rows")) == Counter([*range(300), 200])
