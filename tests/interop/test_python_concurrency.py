"""Where `serve` runs plain and `async` functions, and how many at once."""

import pytest
from one_child import OneChild


@pytest.mark.parametrize("kind", ["serve meeting", "serve decorated meeting"])
def test_1000_coroutines_wait_at_once_on_one_loop(project, kind):
    jobs = OneChild(project, kind, in_flight=1000)
    daemon = jobs.start()

    jobs.send("work", "meets", *map(str, range(1000)))

    daemon.wait_settled("done", 1000)
    threads = project.notes("threads")
    assert len(threads) == 1000 and max(map(int, threads)) <= 4
    assert daemon.stop() == 0 and not daemon.logs("Traceback")


def test_a_plain_function_has_the_main_thread_and_does_not_block_the_loop(project):
    jobs = OneChild(project, "serve mixed")
    daemon = jobs.start()
    jobs.begin("work", "waits", "plain")

    jobs.send("brief", "returns", "async")

    daemon.wait_settled("done", job_name="brief")
    jobs.go()
    daemon.wait_settled("done", job_name="work")
    assert daemon.stop() == 0 and not daemon.logs("Traceback")


def test_async_functions_that_are_given_a_thread_each_may_block(project):
    jobs = OneChild(project, "serve blocking meeting", in_flight=8)
    daemon = jobs.start()

    jobs.send("work", "meets", *map(str, range(8)))

    daemon.wait_settled("done", 8)


@pytest.mark.parametrize(
    ("functions", "in_flight"),
    [("plain", 16), ("async", 1), ("async", 16), ("lambda", 16), ("both", 1)],
)
def test_functions_can_use_what_is_tied_to_the_main_thread(project, functions, in_flight):
    jobs = OneChild(project, f"serve tied {functions}", in_flight)
    jobs.start()

    for job in ("work", "brief"):
        assert jobs.cli("enqueue", job, '["returns", "a"]', "--wait").strip() == '"a"'
