import io
import sys

import pytest

import unilog
from unilog.cli import main


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def printed(monkeypatch, encoding, *arguments):
    terminal = Terminal(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "argv", ["unilog", *arguments])
    monkeypatch.setenv("COLUMNS", "160")
    with pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code
    return terminal.buffer.getvalue().decode(encoding)


def test_export_to_a_terminal_spells_out_escapes_in_names(monkeypatch):
    with unilog.start([], id="job") as run:
        run.log({"loss\x1b[2J\x9b": 0.5})
    text = printed(monkeypatch, "utf-8", "export", "job")
    assert r"train/loss\x1b[2J\x9b" in text and "0.5" in text and "\x1b" not in text


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize("command", [["ls"], ["show", "a"], ["export", "a"]], ids=lambda command: command[0])
def test_commands_spell_out_what_the_output_cannot_hold(monkeypatch, encoding, command):
    for name in "ab":
        with unilog.start([], id=name, name=f"精{name}", hparams={"notes": name * 500}) as run:
            run.log({"精度": 0.5})
    assert r"train/\u7cbe\u5ea6" in printed(monkeypatch, encoding, *command)
