import nbclient
import nbformat
from support import stores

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
