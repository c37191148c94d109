import time

import nbclient
import nbformat
import pytest
from support import stores

import unilog

TRAINING = """
import unilog
run = unilog.start([unilog.backends.Console(total=8), "mlflow"])
for _ in range(4):
    run.log({"[red]<b>loss": 2.0, "x": run.step})
run.flush()
"""


@pytest.fixture(autouse=True)
def own_ipython(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def test_a_notebook_shows_the_bar_keeps_its_prints_and_has_a_helper_process(database):
    first, second = execute(TRAINING, "print('mine')")
    (bar,) = (output.data for output in first if output.output_type == "display_data")
    assert "step 4/8" in bar["text/plain"] and "[red]&lt;b&gt;loss 2" in bar["text/html"]
    assert "Warning" not in str(first) and [output.text for output in second] == ["mine\n"]
    assert stores.mlflow_scalars(database)["train/x"] == [(1, 0), (2, 1), (3, 2), (4, 3)]


def execute(*cells):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, allow_errors=True)
    return [cell.outputs for cell in notebook.cells]


def test_a_cell_that_is_run_again_closes_its_earlier_run_and_curves_are_drawn():
    start = "run = unilog.start([], id='a')\nrun.log({'<i>loss': run.step + 5.0})"
    broken = "other = unilog.start([], name='b')\nassert not first"
    outputs = execute(
        "import unilog; first = True", start, start, broken, "first = False", broken,
        "run.show()", "run.log({'<i>loss': 0.25}); run.close(); other.close()", "unilog.read('a')", "unilog.runs()",
    )  # fmt: skip
    assert [number for number, one in enumerate(outputs) if "'error'" in str(one)] == [3]
    assert unilog.read("a").scalars("<i>loss") == [(1, 5.0), (2, 6.0), (3, 0.25)]
    assert sorted(run.status for run in unilog.runs() if run.name == "b") == ["failed", "finished"]
    live, history, table = (outputs[number][0].data["text/html"] for number in (6, 8, 9))
    assert "finished at step 3" in live and "&lt;i&gt;loss 0.25" in live and "<i>" not in live + history + table
    assert history == live and table.count("<tr>") == 4


def test_output_is_captured_across_cells_and_an_idle_kernel_is_no_stall():
    cells = [
        "import time, unilog\nrun = unilog.start([], id='a', capture=['output'], stall=2)\nprint('one')",
        "print('two')",
        "run.close()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(
        notebook, on_cell_executed=lambda cell, cell_index, **_: time.sleep(3 * (cell_index == 1))
    ).execute()
    history = unilog.read("a")
    assert [cell.outputs[0].text for cell in notebook.cells[:2]] == ["one\n", "two\n"]
    assert history.names == ["output"] and history.media("output")[0][1].data == b"one\ntwo\n"
