"""Whatever Redis refuses, a commit is whole or nothing, and the other jobs go on."""

from rig import Daemon, Rig, holds_for


def start(rig: Rig, ready: bool = True, **sections) -> Daemon:
    keys = {"write": ["${payload.write[*]}"], "read": ["${payload.read[*]}"]}
    job = rig.job(id="${payload.name}", retry={"attempts": 1}, **keys)
    return rig.start(rig.config(jobs={"work": job}, **sections), ready=ready)


def script(name, write=(), read=(), **more) -> dict:
    return {"name": name, "write": list(write), "read": list(read), "add": 1, **more}


def allow(rig: Rig, *rules: str) -> None:
    rig.redis.execute_command("ACL", "SETUSER", "default", *rules)


def test_a_user_without_channels_commits_whole_and_is_told_what_it_lacks(rig: Rig):
    rig.private_redis()
    allow(rig, "resetchannels")
    daemons = [start(rig, locks={"lease": "1s"}) for _ in range(2)]

    rig.amqp.publish_all(rig.queue, [script(n, write="ab") for n in range(20)])

    rig.handler.wait_finished(20)
    for daemon in daemons:
        daemon.stop()
    assert (rig.state("a"), rig.state("b"), len(rig.handler.started())) == (20, 20, 20)
    assert "ACL SETUSER" in daemons[0].wait_log("may not publish")["message"]


def test_a_key_that_may_not_be_written_fails_its_job_alone_and_writes_nothing(rig: Rig):
    rig.private_redis()
    prefix = f"{{{rig.namespace}}}:"
    allow(rig, "resetkeys", "%R~*", f"~{prefix}[^s]*", f"~{prefix}sess*", f"~{prefix}state:[^z]*")
    daemon = start(rig)
    jobs = [script(n, write=[f"k{n}"], gate="go") for n in range(30)]
    rig.amqp.publish_all(rig.queue, [*jobs[:15], script("bad", write="az", gate="go"), *jobs[15:]])
    rig.handler.wait_started(31)

    rig.handler.open("go")

    daemon.wait_settled("done", 30)
    assert "state:z" in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
    assert (rig.state("a"), rig.state("z"), len(rig.handler.started())) == (None, None, 31)
    assert daemon.metric("reconnects_total", server="redis") == 0


def test_a_key_of_the_wrong_type_fails_its_job_alone(rig: Rig):
    prefix = f"{{{rig.namespace}}}:"
    for key in ("state:a", "readers:lock:b", "line:lock:c"):
        rig.redis.rpush(prefix + key, "not ours")
    daemon = start(rig)

    bad = [script("a", write="a"), script("b", read="b"), script("c", write="c")]
    rig.amqp.publish_all(rig.queue, [*bad, *(script(n, write=[f"k{n}"]) for n in range(100))])

    daemon.wait_settled("done", 100)
    for letter in rig.amqp.take(rig.dead_queue, 3):
        assert "WRONGTYPE" in letter.headers["leasehold-error"]
    assert daemon.metric("reconnects_total", server="redis") == 0
    assert not rig.redis.keys(f"{prefix}lock:*")


def test_a_user_that_lacks_a_command_runs_no_job_until_it_has_it(rig: Rig):
    rig.private_redis()
    allow(rig, "-zrem", "-strlen")
    daemon = start(rig, ready=False)
    rig.amqp.declare(rig.queue)
    rig.publish(script("job", write="a"))

    assert "+strlen +zrem" in daemon.wait_log("may not use")["message"]
    holds_for("no job runs", lambda: not rig.handler.started() and not daemon.is_ready(), 0.5)
    allow(rig, "+@all")
    daemon.wait_settled("done")


def test_a_job_with_too_much_state_is_refused_before_that_is_read(rig: Rig):
    rig.private_redis()
    keys = [f"big{n}" for n in range(70)]
    for key in keys:
        rig.redis.set(f"{{{rig.namespace}}}:state:{key}", '"' + "x" * 1_000_000 + '"')
    daemon = start(rig)

    rig.amqp.publish_all(rig.queue, [script("all", read=keys), script("next", write=["a"])])

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "too_large"
    assert "64MiB" in letter.headers["leasehold-error"]
    daemon.wait_settled("done")
    assert rig.redis.info("stats")["total_net_output_bytes"] < 1_000_000
    assert not rig.redis.keys(f"{{{rig.namespace}}}:readers:*")
