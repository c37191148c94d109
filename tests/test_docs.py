"""Runs the manual's Python examples, and checks its links and the tests that it names."""

import re

import pytest
import torch
from support import known, learners
from support.processes import ROOT, TESTS

import unilog
from unilog.testing import BackendContract

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [page for page in PAGES if "```python" in page.read_text()]


def given(heading):
    """What an example under `heading` takes for granted."""
    model = known.Model()
    names = {
        "model": model,
        "optimizer": known.sgd(model),
        "train": known.loader(known.TRAIN),
        "val": known.loader(known.VAL),
    }
    if heading in ("Lightning", "unilog"):
        import lightning

        trainer, module = (
            lightning.Trainer(max_epochs=1, **known.QUIET),
            known.lightning_module(lightning.LightningModule),
        )
        return names | {"L": lightning, "trainer": trainer, "model": module()}
    if heading == "Keras":
        return dict(zip("xy", known.keras_data(known.TRAIN), strict=True), model=known.keras_model())
    if heading == "Checkpoints":
        return {"trainer": known.hugging_face_trainer(save_strategy="epoch")}
    if heading == "Hugging Face":
        return {"trainer": known.hugging_face_trainer()}
    if heading == "Ignite":
        return names | dict(zip(("trainer", "evaluator"), known.ignite_engines(model, names["optimizer"]), strict=True))
    if heading == "Stable-Baselines3":
        return {"model": learners.agent()}
    if heading == "XGBoost and LightGBM":
        return {"x": learners.X, "y": learners.Y, "x_val": learners.X_VAL, "y_val": learners.Y_VAL}
    if heading == "Accelerate":
        from accelerate import Accelerator

        return {"accelerator": Accelerator(cpu=True)}
    return names


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, database, tmp_path, warnings):
    namespace, heading = {"unilog": unilog, "torch": torch, "__name__": __name__}, None
    for title, code in re.findall(r"^#+ ([^\n]+)|^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        heading = title or heading
        if code:
            namespace |= given(heading)
            exec(compile(code, page.name, "exec"), namespace)
    assert list(tmp_path.glob("runs/*/*/journal.jsonl"))
    assert [text for text in warnings() if "does not take" not in text] == []
    if "TestJSONLines" in namespace:
        for name in filter(lambda name: name.startswith("test_"), dir(BackendContract)):
            getattr(namespace["TestJSONLines"](), name)(tmp_path / name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / path).exists()
        headings = re.findall(r"^#+ (.+)", (page.parent / path).read_text().lower(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
    tests = "".join(path.read_text() for path in TESTS.glob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", page.read_text()) if f"def {name}(" not in tests] == []
