"""Child processes, background work and command lines, also as Windows has them."""

import os
import subprocess
import sys
import threading

import pytest

from unilog.util.child import Child
from unilog.util.paths import write_whole
from unilog.util.processes import command_line, import_path
from unilog.util.threads import Background

ECHO = """
import os

def main(parent):
    print("\\u2588 is no message", flush=True)
    parent.send((parent.receive(), os.read(0, 1)))
"""


def test_a_child_is_heard_past_a_site_hook_and_its_own_prints_and_leaves_stdin_free(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    (site / "echo.py").write_text(ECHO)
    environment = {**os.environ, "PYTHONPATH": str(site), "PYTHONIOENCODING": "cp1252"}
    child = Child("echo", "", environment, [*import_path(), str(site)])
    child.send("a" * 1_000_000)
    assert child.receive() == ("a" * 1_000_000, b"")
    with pytest.raises(EOFError):
        child.receive()
    assert not child.is_alive


def test_on_windows_a_child_has_a_process_group_of_its_own(monkeypatch):
    def launch(command, **options):
        raise OSError(options["creationflags"])

    monkeypatch.setattr(subprocess, "Popen", launch)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(OSError, match=str(0x200)):
        Child("echo", "", {}, [])


def test_the_working_folder_is_on_a_childs_path_only_for_a_module_that_came_from_it(tmp_path, monkeypatch):
    (tmp_path / "my_tracker.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "my_tracker", __import__("my_tracker"))
    assert str(tmp_path) not in import_path() and import_path("my_tracker")[0] == str(tmp_path)


@pytest.mark.parametrize(
    ("platform", "plain", "with_variable"),
    [
        ("linux", "unilog sync 'my runs'", "DIR='a b' trackio show"),
        ("win32", 'unilog sync "my runs"', 'cmd /c "set DIR=a b&& trackio show"'),
    ],
)
def test_a_command_is_spelled_for_the_systems_shell(platform, plain, with_variable, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert command_line("unilog", "sync", "my runs") == plain
    assert command_line("trackio", "show", DIR="a b") == with_variable


def test_a_file_is_replaced_once_its_reader_on_windows_has_let_go(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def refusing(new, path):
        if refusals:
            raise refusals.pop()
        replace(new, path)

    monkeypatch.setattr(os, "replace", refusing)
    write_whole(tmp_path / "cursor.json", b"{}")
    assert (tmp_path / "cursor.json").read_bytes() == b"{}"


def test_background_work_keeps_each_threads_order_and_misses_nothing():
    done = []
    background = Background("test", done.append)

    def put(name):
        for number in range(2_000):
            background.put((name, number))

    threads = [threading.Thread(target=put, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    background.wait(60)
    assert sorted(done, key=lambda item: item[0]) == [(name, number) for name in "abc" for number in range(2_000)]
