"""`enqueue` of JSON Lines, as people save them."""

import os
import pty
import select
import subprocess

import pytest

from rig import BINARY, Rig, wait_for


def test_a_byte_order_mark_crlf_and_blank_lines_are_not_part_of_any_job(rig: Rig):
    rig.cli("enqueue", "work", stdin='\ufeff{"n": 1}\r\n\r\n  \n{"n": 9007199254740993}\r\n[3]')

    assert rig.amqp.depth(rig.queue) == 3
    bodies = [message.body for message in rig.amqp.take(rig.queue, 3)]
    assert sorted(bodies) == [b"[3]", b'{"n": 1}', b'{"n": 9007199254740993}']


@pytest.mark.parametrize(
    ("bad", "advice"),
    [
        ("{oops", "double quotes"),
        ("{} {}", "trailing characters"),
        ('{"n": NaN}', "write null"),
        ("[", "a line to itself"),
        ("{}\r{}", "LF or CRLF"),
    ],
)
def test_a_bad_line_is_named_and_nothing_after_it_is_sent(rig: Rig, bad, advice):
    done = rig.cli("enqueue", "work", stdin=f"1\n\n2\n{bad}\n3\n", expect=None)

    assert done.returncode != 0 and "line 4" in done.stderr
    assert advice in done.stderr
    assert rig.amqp.depth(rig.queue) == 2


def test_lines_are_published_as_they_come(rig: Rig):
    command = [BINARY, "enqueue", "work", "--config", rig.write_config(rig.config())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as enqueue:
        enqueue.stdin.write(b"1\n")
        wait_for("the first line", lambda: rig.amqp.depth(rig.queue) == 1)
        enqueue.stdin.write(b"2\n" * 5000)

    assert (enqueue.returncode, rig.amqp.depth(rig.queue)) == (0, 5001)


def test_a_terminal_is_shown_the_count_so_far(rig: Rig):
    screen, terminal = pty.openpty()
    rig.cleanup.callback(os.close, screen)
    rig.cleanup.callback(os.close, terminal)
    command = [BINARY, "enqueue", "work", "--config", rig.write_config(rig.config())]
    options = {"stdin": subprocess.PIPE, "stderr": terminal, "env": {"TERM": "xterm"}}
    shown = bytearray()

    def shows_the_count() -> bool:
        if select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return b"3 enqueued" in shown

    with subprocess.Popen(command, bufsize=0, **options) as enqueue:
        enqueue.stdin.write(b"1\n2\n3\n")
        wait_for("the count", shows_the_count)
