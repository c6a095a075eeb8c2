"""What reaches a console or a pipe."""

import os
import subprocess
from pathlib import Path

import kit
import pytest

import common


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("chargclm", "--out run --generate 猫"), ("tabulm", "--check-tables cat.csv")]
)
def test_output_is_utf8_under_a_windows_code_page_and_a_closed_pipe_is_quiet(name, flags):
    kit.tiny("chargclm", "run", "--stop-at 1")
    Path("cat.csv").write_text("猫,b\n1,2\n")
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "猫" in kit.shell(name, flags, env=env).stdout

    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(kit.command(name, flags), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 0 and "error" not in done.stderr.lower() and "Broken" not in done.stderr


def test_escape_sequences_in_a_file_stay_text(capsys):
    common.show("a\x1b]0;title\x07\x9b2J\tb")
    assert capsys.readouterr().err == "a\\x1b]0;title\\x07\\x9b2J\tb\n"


def test_in_a_log_file_an_error_starts_its_own_line_during_progress(capfd):
    for _ in common.progress([1], "reading"):
        common.show("error: bad")
    assert capfd.readouterr().err == "error: bad\n"
