"""`leasehold install`, which the chart's init container runs."""

import filecmp
import stat

from rig import BINARY, Rig


def test_install_copies_the_program_also_over_a_copy_that_is_running(rig: Rig):
    program = rig.folder / "opt" / "bin" / "leasehold"
    assert rig.cli("install", str(program.parent)).stdout == f"{program}\n"
    daemon = rig.start(binary=program)

    rig.cli("install", str(program.parent), binary=program, config=rig.folder / "none.toml")

    assert list(program.parent.iterdir()) == [program] and daemon.is_ready()
    assert filecmp.cmp(program, BINARY) and stat.S_IMODE(program.stat().st_mode) == 0o755


def test_install_says_where_it_cannot_write_and_leaves_nothing(rig: Rig):
    taken = rig.folder / "opt" / "leasehold"
    taken.mkdir(parents=True)
    assert f"cannot write {taken}" in rig.cli("install", str(taken.parent), expect=1).stderr
    assert list(taken.parent.iterdir()) == [taken]
