"""Each public name has a docstring that helps in an editor, and a place in the manual."""

import ast
import importlib
import inspect
import re

import pytest
import typer
from support.processes import ROOT

import unilog
from unilog.cli import app

EXPORTING = ["unilog", "unilog.backends", "unilog.testing", "unilog.compat", "unilog.compat.wandb"]
ADAPTERS = ROOT / "unilog" / "frameworks"


def exported(module_name):
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in module.__all__}


def members(cls):
    """The methods and properties that unilog gives a class. `notices` is for unilog's own use."""
    for name, member in list(vars(cls).items()):
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        ours = inspect.isfunction(function) and function.__module__.startswith("unilog")
        if ours and not name.startswith(("_", "test_", "model_")) and name != "notices":
            yield name


def manual():
    return "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize("module_name", EXPORTING)
def test_each_public_name_has_a_docstring(module_name):
    lacking = []
    for name, value in exported(module_name).items():
        if not value.__doc__:  # a class's own, since it does not inherit this attribute
            lacking.append(name)
        if inspect.isclass(value):
            lacking += [f"{name}.{member}" for member in members(value) if not inspect.getdoc(getattr(value, member))]
    assert lacking == []


def test_each_frameworks_callback_and_logger_has_a_docstring():
    """Read from the source, since importing every framework takes long."""
    classes = [
        (path.stem, node)
        for path in ADAPTERS.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name.startswith("Unilog")
    ]
    assert len(classes) > 10
    assert [f"{module}.{node.name}" for module, node in classes if not ast.get_docstring(node)] == []


@pytest.mark.parametrize(
    "function",
    [unilog.start, unilog.join, unilog.Run.log, unilog.Run.log_steps, unilog.Run.watch, unilog.Run.evaluation],
    ids=lambda function: function.__name__,
)
def test_each_argument_is_explained(function):
    explained = re.findall(r"^ +(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert explained == [name for name in inspect.signature(function).parameters if name != "self"]


def test_the_manual_has_each_public_name_and_option():
    text = manual()
    names = [*exported("unilog"), *exported("unilog.backends"), *inspect.signature(unilog.attach).parameters]
    names += [*members(unilog.Run), *members(unilog.History), *members(unilog.Runs)]
    assert [name for name in names if name != "extras" and not re.search(rf"[`.(]{name}\b", text)] == []


def test_the_reference_has_each_command_and_flag():
    rows = re.findall(r"^\| `unilog (\w+)(.*)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    commands = typer.main.get_command(app).commands
    assert sorted(name for name, _ in rows) == sorted(commands)
    for name, row in rows:
        flags = [one.opts for one in commands[name].params if one.opts[0].startswith("-") and one.opts != ["--dir"]]
        assert [spellings for spellings in flags if not any(f"[{flag}" in row for flag in spellings)] == [], name
