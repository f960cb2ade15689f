"""Progress on a terminal and in a log."""

import io

from jax_rwkv._progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, **options):
    with progress_bar(3, file=stream, bar_format="{n}/{total}", **options) as bar:
        for _ in range(3):
            bar.update()
    return stream.getvalue()


def test_a_log_gets_plain_lines_and_a_terminal_a_bar():
    assert shown(io.StringIO(), mininterval=0) == "1/3\n2/3\n3/3\n"
    assert shown(io.StringIO(), mininterval=600) == "3/3\n"
    assert shown(io.StringIO(), delay=600) == shown(io.StringIO(), disable=True) == ""
    assert shown(Terminal(), mininterval=0).startswith("\r0/3\r1/3")
