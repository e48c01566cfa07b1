"""The pool is bounded, and shared fairly."""

from rig import Rig, holds_for, process_exists, wait_for


def test_a_pool_of_three_never_runs_a_fourth_job(rig: Rig):
    other = rig.new_queue("other")
    jobs = {"work": rig.job(), "other": rig.job(queue=other)}
    daemon = rig.start(rig.config(pool={"concurrency": 3}, jobs=jobs))

    for queue in (rig.queue, other):
        rig.amqp.publish_all(queue, [{"gate": "go", "sleep": 0.03}] * 20)

    rig.handler.wait_started(3)
    holds_for("three jobs started", lambda: len(rig.handler.started()) == 3, 0.5)
    assert (daemon.metric("jobs_running"), daemon.metric("pool_slots")) == (3, 3)
    rig.handler.open("go")
    daemon.wait_settled("done", 40)
    assert rig.handler.most_at_once() == 3


def test_a_job_keeps_to_its_own_concurrency_and_leaves_the_rest_of_the_pool_free(rig: Rig):
    other = rig.new_queue("other")
    jobs = {"narrow": rig.job(concurrency=2), "wide": rig.job(queue=other)}
    daemon = rig.start(rig.config(pool={"concurrency": 8}, jobs=jobs))

    rig.amqp.publish_all(rig.queue, [{"gate": "go"}] * 10)
    rig.handler.wait_started(2)
    rig.amqp.publish_all(other, [{"gate": "go"}] * 10)

    rig.handler.wait_started(8)
    assert daemon.metric("jobs_running", job_name="wide") == 6
    rig.handler.open("go")
    daemon.wait_settled("done", 20)
    assert rig.handler.most_at_once("narrow") == 2


def test_a_stuck_job_is_stopped_at_its_timeout_and_frees_its_slot(rig: Rig):
    job = rig.job(timeout="2s", retry={"attempts": 1})
    daemon = rig.start(rig.config(pool={"concurrency": 1}, jobs={"work": job}))

    rig.publish({"name": "stuck", "gate": "never", "ignore_term": True})
    [stuck] = rig.handler.wait_started(name="stuck")
    rig.publish({"name": "next"})

    [following] = rig.handler.wait_finished(name="next")
    assert following.started - stuck.started >= 2
    assert not process_exists(stuck.pid)
    [letter] = rig.amqp.take(rig.dead_queue)
    assert "time" in letter.headers["leasehold-error"]
    daemon.wait_metric("jobs_running", 0)


def test_a_handler_that_crashes_costs_one_attempt_and_not_the_daemon(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"delay": "100ms"})}))

    rig.publish({"exit": 1})

    daemon.wait_settled("done")
    assert [run.attempt for run in rig.handler.started()] == [1, 2]
    assert daemon.settled("retried") == 1


def test_a_backlog_stays_in_the_broker(rig: Rig):
    daemon = rig.start(rig.config(pool={"concurrency": 4}))

    rig.amqp.publish_all(rig.queue, [{"gate": "go"}] * 200)

    rig.handler.wait_started(4)
    daemon.wait_metric("jobs_waiting", 4)
    assert daemon.metric("queue_prefetch", queue=rig.queue) == 8
    holds_for("192 jobs in the queue", lambda: rig.amqp.depth(rig.queue) == 192, 1)


def test_a_fixed_prefetch_is_kept_for_each_queue(rig: Rig):
    other = rig.new_queue("other")
    jobs = {"work": rig.job(), "other": rig.job(queue=other)}
    rig.start(rig.config(jobs=jobs, queues={rig.queue: {"prefetch": 3}, other: {"prefetch": 5}}))

    for queue in (rig.queue, other):
        rig.amqp.publish_all(queue, [{"gate": "go"}] * 20)

    def depths() -> tuple[int, int]:
        return rig.amqp.depth(rig.queue), rig.amqp.depth(other)

    rig.handler.wait_started(8)
    wait_for("both windows to fill", lambda: depths() == (17, 15))
    holds_for("no further delivery", lambda: depths() == (17, 15), 0.5)


def test_a_flooded_queue_does_not_starve_another(rig: Rig):
    quiet = rig.new_queue("quiet")
    jobs = {"flood": rig.job(), "quiet": rig.job(queue=quiet)}
    queues = {rig.queue: {"prefetch": 200}}
    daemon = rig.start(rig.config(pool={"concurrency": 2}, jobs=jobs, queues=queues))
    rig.amqp.publish_all(rig.queue, [{"name": "flood", "gate": "go", "sleep": 0.02}] * 400)
    daemon.wait_metric("jobs_waiting", 198, job_name="flood")

    rig.amqp.publish_all(quiet, [{"name": "quiet"}] * 4)
    daemon.wait_metric("jobs_waiting", 4, job_name="quiet")
    rig.handler.open("go")

    rig.handler.wait_finished(4, name="quiet")
    assert [run.name for run in rig.handler.started()][:20].count("quiet") == 4
