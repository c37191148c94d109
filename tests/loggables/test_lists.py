import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

import unilog
from unilog.loggables import device
from unilog.loggables.base import pending
from unilog.loggables.lists import per_class, spread


def test_every_picture_of_a_list_is_kept():
    red = PIL.Image.new("RGB", (2, 2), (200, 0, 0))
    found = spread((red, unilog.Text("caption"), Figure(figsize=(1, 1), dpi=20)))
    assert list(found) == ["0", "1", "2"]
    assert found["0"].to_pil().getpixel((0, 0)) == (200, 0, 0)
    assert (found["1"].text, found["2"].width) == ("caption", 20)


@pytest.mark.parametrize("values", [[], [1.0, 2.0], ["a"], [np.zeros((2, 2))], [0] * 5_000])
def test_other_lists_are_not_spread(values):
    assert spread(values) is None


def test_too_long_a_list_is_refused():
    with pytest.raises(ValueError, match="1,001 items, and the limit is 1,000"):
        spread([unilog.Text("a")] * 1_001)


@pytest.mark.parametrize(
    "vector",
    [
        [0.5, 1], (np.float32(0.5), torch.tensor(1)), np.array([0.5, 1]), np.array([[0.5, 1]]),
        torch.tensor([0.5, 1], dtype=torch.bfloat16, requires_grad=True),
    ],
)  # fmt: skip
def test_a_vector_gives_a_value_for_each_class(vector):
    assert per_class({"f1": vector, "acc": 0.75}) == {"f1": {"0": 0.5, "1": 1}, "acc": 0.75}


@pytest.mark.parametrize("value", [1, 0.5, "text", None, torch.ones(1), np.ones((2, 2, 2)), ["cat", "dog"]])
def test_what_is_no_vector_or_matrix_is_unchanged(value):
    assert per_class(value) is value


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_matrix_gives_a_table(make):
    table = per_class(make([[3, 1], [0, 4]]))
    assert (table.columns, table.rows) == (("0", "1"), ((3, 1), (0, 4)))


@pytest.mark.parametrize("vector", [np.zeros(1_001), [0.0] * 1_001])
def test_too_many_classes_are_refused(vector):
    with pytest.raises(ValueError, match="1,001 classes, and the limit is 1,000"):
        per_class(vector)


def test_results_on_a_device_stay_there_and_arrive_as_they_were(monkeypatch):
    monkeypatch.setattr(device, "HOST_DEVICES", frozenset())
    vector = torch.tensor([0.5, 1.0])
    matrix = torch.eye(2)
    found = per_class({"f1": vector, "confusion": matrix})
    assert torch.is_tensor(found["f1"]["0"]) and pending(found["confusion"]).waits_for is not None
    with unilog.start([]) as run:
        run.log(found)
        vector.zero_()
        matrix.zero_()
    history = unilog.read(run.dir)
    assert history.scalars("train/f1/1") == [(1, 1.0)]
    assert history.media("train/confusion")[0][1].rows == ((1, 0), (0, 1))
