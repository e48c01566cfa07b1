"""What a config's text says is what the daemon does, or else it says so."""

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


def test_a_redis_database_given_as_a_parameter_is_refused_and_the_fix_keeps_the_data(
    rig: Rig, redis_kind
):
    server = rig.private_redis()
    address = f"redis://127.0.0.1:{server.port}"
    rig.cli("state", "set", "a", "20", config=rig.config(redis={"url": address}))
    config = rig.config(redis={"url": f"{address}?db=3&password=s3cret"})

    for command in ["check"], ["run"], ["state", "get", "a"]:
        said = rig.cli(*command, config=config, expect=2).stderr
        assert "redis.url: the parameter db would be ignored" in said
        assert "its data is in database 0, so remove the parameter and change nothing else" in said
        assert "s3cret" not in said

    assert rig.cli_json("state", "get", "a", config=rig.config(redis={"url": address})) == [20]


def test_a_variable_that_would_miss_its_database_is_refused(rig: Rig):
    rig.config(databases={"Main": {"url": "postgres://127.0.0.1/staging"}})
    override = {"LEASEHOLD__DATABASES__MAIN__URL": "postgres://127.0.0.1/shop"}

    assert "only in case" in rig.cli("check", env=override, expect=2).stderr


@pytest.mark.parametrize("name", ["empty.toml", "empty.yaml"])
def test_an_empty_file_is_told_a_job_that_works(rig: Rig, name):
    file = rig.folder / name
    file.write_text("")
    commands = ["check"], ["run"], ["try", "a", "{}"], ["enqueue", "a", "{}"], ["pause", "a"]
    [said] = {rig.cli(*command, config=file, expect=2).stderr for command in commands}

    file.write_text(said.partition("as in:")[2])
    rig.cli("try", "hello", "{}", config=file)
