"""What a config's text says is what the daemon does, or else it says so."""

import json

import pytest

from rig import Rig


def test_unquoted_yaml_reaches_the_child_as_it_is_spelled(rig: Rig):
    config = rig.folder / "leasehold.yaml"
    config.write_text("""
jobs:
  work:
    queue: q
    handler:
      kind: exec
      command: [sh, -c, 'echo "$PIN $VERSION $0" > seen', 007]
      env: {PIN: 041496, VERSION: 3.10}
""")

    rig.cli("try", "work", "{}", config=config)

    assert (rig.folder / "seen").read_text() == "041496 3.10 007\n"


def test_ignored_parts_of_urls_are_warned_of_stay_ignored_and_are_never_shown(rig: Rig):
    redis_url = rig.redis_url.replace("://", "://s3cret@") + "?db=3"
    config = rig.config(
        amqp={"url": rig.amqp.url + "?password=s3cret"},
        redis={"url": redis_url},
        jobs={"work": rig.job(write="a")},
    )

    checked = rig.cli("check", "--print")
    daemon = rig.start(config)
    rig.publish({"add": 1})

    daemon.wait_settled("done")
    assert rig.state("a") == 1
    assert "***@" in json.loads(checked.stdout)["redis"]["url"][0]
    for said in (checked.stderr, daemon.output()):
        for advice in ("set amqp.password", "redis://:PASSWORD@host", "db is ignored"):
            assert advice in said
    assert "s3cret" not in checked.stdout + checked.stderr + daemon.output()


@pytest.mark.parametrize("name", ["empty.toml", "empty.yaml"])
def test_an_empty_file_is_told_a_job_that_works(rig: Rig, name):
    file = rig.folder / name
    file.write_text("")
    commands = ["check"], ["run"], ["try", "a", "{}"], ["enqueue", "a", "{}"], ["pause", "a"]
    [said] = {rig.cli(*command, config=file, expect=2).stderr for command in commands}

    file.write_text(said.partition("as in:")[2])
    rig.cli("try", "hello", "{}", config=file)
