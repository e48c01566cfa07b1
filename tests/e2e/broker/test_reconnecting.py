"""The daemon recovers from lost connections and deleted queues, and loses no job to either."""

from signal import SIGCONT, SIGSTOP

from rig import Rig, free_port, holds_for, wait_for


def test_a_daemon_started_during_an_outage_begins_once_it_ends(rig: Rig):
    broker, redis = rig.proxy(rig.amqp.url), rig.proxy(rig.redis_url)
    broker.refuse()
    redis.refuse()
    job = rig.job(write=["key"])
    config = rig.config(amqp={"url": broker.url}, redis={"url": redis.url}, jobs={"work": job})
    daemon = rig.start(config, ready=False)
    holds_for("live and unready", lambda: daemon.is_live() and not daemon.is_ready(), 1)

    broker.restore()
    redis.restore()

    daemon.wait_ready()
    rig.publish({})
    daemon.wait_settled("done")


def test_an_outage_shows_in_the_probe_and_the_queues_gauge(rig: Rig):
    broker = rig.proxy(rig.amqp.url)
    daemon = rig.start(rig.config(amqp={"url": broker.url}))
    assert daemon.metric("consumer_up", queue=rig.queue) == 1

    broker.refuse()
    daemon.wait_metric("consumer_up", 0, queue=rig.queue)
    assert (daemon.is_live(), daemon.is_ready()) == (True, False)
    rig.publish({})

    broker.restore()
    daemon.wait_settled("done")
    assert (daemon.is_ready(), daemon.metric("consumer_up", queue=rig.queue)) == (True, 1)
    assert daemon.metric("reconnects_total", server="amqp") >= 1


def test_reconnecting_backs_off(rig: Rig):
    # With nothing behind it, this proxy counts each connection and closes it.
    door = rig.proxy(f"amqp://127.0.0.1:{free_port()}")
    daemon = rig.start(rig.config(amqp={"url": door.url}), ready=False)

    wait_for("several tries", lambda: door.accepted >= 3)

    holds_for("few tries", lambda: door.accepted < 40, 3)
    assert daemon.is_live()


def test_a_silent_connection_is_given_up_for_a_new_one(rig: Rig):
    broker = rig.proxy(rig.amqp.url)
    daemon = rig.start(rig.config(amqp={"url": f"{broker.url}?heartbeat=1"}))

    broker.silence(new=False)
    rig.publish({"fail": 1, "after": "100ms"})

    daemon.wait_settled("done")


def test_the_daemon_moves_along_a_list_of_nodes(rig: Rig):
    first, second = rig.proxy(rig.amqp.url), rig.proxy(rig.amqp.url)
    second.refuse()
    urls = [f"amqp://127.0.0.1:{free_port()}", first.url, second.url]
    daemon = rig.start(rig.config(amqp={"url": urls}))

    first.refuse()
    second.restore()

    rig.publish({"fail": 1, "after": "100ms"})
    daemon.wait_settled("done")
    rig.cli("enqueue", "work", "{}")
    daemon.wait_settled("done", 2)


def test_a_running_job_outlives_its_connection_and_its_redelivery_is_a_duplicate(rig: Rig):
    broker = rig.proxy(rig.amqp.url)
    daemon = rig.start(rig.config(amqp={"url": broker.url}, jobs={"work": rig.job(write=["key"])}))
    rig.publish({"gate": "go", "add": 1}, message_id="m")
    rig.handler.wait_started()

    broker.cut()
    daemon.wait_metric("reconnects_total", 1, server="amqp")
    wait_for("the redelivery", lambda: daemon.is_ready() and rig.amqp.depth(rig.queue) == 0)
    rig.handler.open("go")

    daemon.wait_settled("done")
    daemon.wait_settled("duplicate")
    assert len(rig.handler.started()) == rig.state("key") == 1
    assert daemon.stop() == 0
    assert rig.amqp.depth(rig.queue) == 0


def test_more_cuts_than_the_delivery_limit_lose_no_waiting_job(rig: Rig):
    """From 4.0, a plain quorum queue drops a message at its 21st delivery."""
    rig.amqp.declare(rig.queue)
    broker = rig.proxy(rig.amqp.url)
    config = rig.config(
        amqp={"url": broker.url},
        pool={"concurrency": 1},
        queues={rig.queue: {"prefetch": 10}},
        jobs={"work": rig.job(id="${payload.name}", retry={"attempts": 1})},
    )
    daemon = rig.start(config)
    rig.amqp.publish_all(rig.queue, [{"name": n, "gate": "go"} for n in range(5)])
    rig.handler.wait_started()

    for _ in range(23):
        reconnects = daemon.metric("reconnects_total", server="amqp")
        broker.cut()
        wait_for(
            "a new consumer with the jobs",
            lambda before=reconnects: (
                daemon.metric("reconnects_total", server="amqp") > before
                and daemon.is_ready()
                and daemon.metric("jobs_waiting") >= 4
            ),
        )
    rig.handler.open("go")

    runs = rig.handler.wait_finished(5)
    assert sorted((run.name, run.attempt) for run in runs) == [(n, 1) for n in range(5)]
    assert rig.amqp.depth(rig.dead_queue) == 0


def test_more_restarts_than_the_delivery_limit_lose_no_job_and_spend_no_attempt(rig: Rig):
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(rig.queue, [{"name": n, "gate": "go"} for n in range(5)])
    rig.config(
        pool={"concurrency": 1},
        shutdown={"drain": "0s"},
        queues={rig.queue: {"prefetch": 10}},
        jobs={"work": rig.job(retry={"attempts": 1})},
    )

    for _ in range(23):
        daemon = rig.start()
        daemon.wait_metric("jobs_waiting", 4)
        assert daemon.stop() == 0
    rig.handler.open("go")

    rig.start().wait_settled("done", 5)
    assert {run.attempt for run in rig.handler.started()} == {1}
    assert sorted(run.name for run in rig.handler.finished()) == list(range(5))


def test_a_deleted_work_queue_is_declared_again(rig: Rig):
    daemon = rig.start()
    rig.publish({"name": "running", "gate": "go"})
    rig.handler.wait_started()

    rig.amqp.delete(rig.queue)

    wait_for("a new consumer", lambda: rig.amqp.consumers(rig.queue))
    rig.handler.open("go")
    rig.publish({"name": "later", "fail": 1, "after": "300ms"})
    rig.handler.wait_finished(2, name="later")
    assert rig.handler.finished("running")
    assert daemon.is_ready()


def test_a_work_queue_that_comes_back_as_another_kind_is_consumed(rig: Rig):
    daemon = rig.start()
    rig.publish({"fail": 1, "after": "100ms"})
    daemon.wait_settled("done")

    daemon.signal(SIGSTOP)
    rig.amqp.delete(rig.queue)
    rig.amqp.declare(rig.queue, "classic")
    daemon.signal(SIGCONT)

    rig.publish({"fail": 1, "after": "100ms"})
    daemon.wait_settled("done", 2)


def test_a_delay_queue_that_is_deleted_is_declared_again_for_the_next_retry(rig: Rig):
    daemon = rig.start()
    rig.publish({"fail": 1, "after": "1m"})
    daemon.wait_settled("retried")

    rig.amqp.delete(f"{rig.queue}.delay.1600")
    rig.publish({"name": "next", "fail": 1, "after": "3100ms"})

    failed, retried = rig.handler.wait_finished(2, name="next")
    assert retried.started - failed.finished >= 3.1


def test_a_deleted_dead_letter_queue_is_declared_again(rig: Rig):
    rig.start()

    rig.amqp.delete(rig.dead_queue)
    rig.publish({"reply": {"outcome": "reject"}}, message_id="m")

    assert rig.amqp.take(rig.dead_queue)[0].properties.message_id == "m"
    assert len(rig.handler.started()) == 1


def test_a_message_that_breaks_the_clients_parser_does_not_stop_the_queue(rig: Rig):
    """A message id that is not UTF-8 ends the connection before the daemon sees the message."""
    queues = {rig.queue: {"arguments": {"x-delivery-limit": 12}}}
    daemon = rig.start(rig.config(queues=queues, jobs={"work": rig.job(id="${payload.name}")}))

    rig.publish({"name": "unreadable"}, message_id=b"\xff\xfe")
    rig.amqp.publish_all(rig.queue, [{"name": n} for n in range(10)])

    def finished() -> set:
        return {run.name for run in rig.handler.finished()}

    wait_for("its neighbours", lambda: finished() >= set(range(10)), timeout=120)
    wait_for("the message", lambda: "unreadable" in finished() or rig.amqp.depth(rig.dead_queue))
    daemon.wait_ready()
