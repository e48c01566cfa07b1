"""`enqueue`, `state get` and `state set`."""

import threading

from rig import Rig, free_port, holds_for


def test_a_job_enqueued_before_any_daemon_has_run_is_kept(rig: Rig):
    rig.cli("enqueue", "work", '{"n": 1}', "--id", "first")

    rig.start()

    [run] = rig.handler.wait_finished()
    assert (run.job["job"], run.job["id"], run.payload) == ("work", "first", {"n": 1})


def test_enqueue_takes_json_lines_and_gives_each_job_an_id(rig: Rig):
    rig.start()

    rig.cli("enqueue", "work", stdin="".join(f'{{"name": {n}}}\n' for n in range(50)))

    runs = rig.handler.wait_finished(50)
    assert sorted(run.name for run in runs) == list(range(50))
    assert len({run.job["id"] for run in runs}) == 50


def test_enqueue_picks_its_job_among_those_of_a_queue(rig: Rig):
    rig.start(rig.config(jobs={"typed": rig.job(type="t"), "rest": rig.job()}))

    rig.cli("enqueue", "typed", "{}")

    assert rig.handler.wait_finished()[0].job["job"] == "typed"


def test_enqueue_refuses_bad_usage_and_publishes_nothing(rig: Rig):
    assert "wrok" in rig.cli("enqueue", "wrok", "{}", expect=2).stderr
    assert "JSON" in rig.cli("enqueue", "work", "{oops", expect=2).stderr
    assert "30" in rig.cli("enqueue", "work", "{}", "--delay", "31d", expect=2).stderr
    assert rig.amqp.depth(rig.queue) + rig.amqp.delayed(rig.queue) == 0


def test_enqueue_fails_when_the_broker_is_down(rig: Rig):
    address = f"127.0.0.1:{free_port()}"
    rig.config(amqp={"url": f"amqp://{address}"})

    assert address in rig.cli("enqueue", "work", "{}", expect=1).stderr


def test_enqueue_fails_when_the_broker_refuses_the_message(rig: Rig):
    rig.amqp.declare(rig.queue, "classic", max_length=1, overflow="reject-publish")
    rig.publish({})

    assert rig.cli("enqueue", "work", "{}", expect=1).stderr
    assert rig.amqp.depth(rig.queue) == 1


def test_state_get_prints_a_value_per_line_with_its_numbers_untouched(rig: Rig):
    value = '{"id":9007199254740993,"price":1.10,"tags":[]}'
    rig.cli("state", "set", "order:1", value)
    rig.cli("state", "set", "debt", "-5")
    rig.cli("state", "set", "pretty", "[\n  1\n]")

    lines = rig.cli("state", "get", "order:1", "unset", "debt", "pretty").stdout.splitlines()

    assert lines[:3] == [value, "null", "-5"]
    assert [line.replace(" ", "") for line in lines[3:]] == ["[1]"]


def test_state_set_refuses_what_is_not_json(rig: Rig):
    assert "JSON" in rig.cli("state", "set", "key", "{oops", expect=2).stderr
    assert rig.state("key") is None


def test_state_set_waits_for_a_job_that_holds_the_key(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(write=["key"])}))
    rig.publish({"gate": "go", "add": 1})
    rig.handler.wait_started()
    setter = threading.Thread(target=rig.cli, args=("state", "set", "key", "100"))

    setter.start()

    holds_for("the key is unset", lambda: rig.state("key") is None, 1)
    rig.handler.open("go")
    setter.join()
    assert rig.state("key") == 100


def test_namespaces_do_not_share_state(rig: Rig):
    rig.cli("state", "set", "key", "1")

    elsewhere = {"LEASEHOLD__NAMESPACE": f"{rig.namespace}-other"}

    assert rig.cli_json("state", "get", "key", env=elsewhere) == [None]
    assert rig.cli_json("state", "get", "key") == [1]


def test_a_command_that_needs_redis_and_has_none_says_so(rig: Rig):
    refused = rig.cli("state", "get", "key", config=rig.config(redis=None), expect=2)

    assert "redis" in refused.stderr.lower()
