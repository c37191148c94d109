import time

import nbclient
import nbformat
from support import stores

import unilog

TRAINING = """
import unilog
run = unilog.start([unilog.backends.Console(total=8), "mlflow"])
for _ in range(4):
    run.log({"[red]<b>loss": 2.0, "x": run.step})
run.flush()
"""


def test_a_notebook_shows_the_bar_keeps_its_prints_and_has_a_helper_process(database, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [TRAINING, "print('mine')"])))
    nbclient.execute(notebook)
    first, second = (cell.outputs for cell in notebook.cells)
    (bar,) = (output.data for output in first if output.output_type == "display_data")
    assert "step 4/8" in bar["text/plain"] and "[red]&lt;b&gt;loss 2" in bar["text/html"]
    assert "Warning" not in str(first) and [output.text for output in second] == ["mine\n"]
    assert stores.mlflow_scalars(database)["train/x"] == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_output_is_captured_across_cells_and_an_idle_kernel_is_no_stall(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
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
