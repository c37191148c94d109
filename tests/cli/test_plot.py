"""`unilog plot`, read back from the figure that it saves."""

import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support.commands import printed

import unilog
from unilog.reading.bands import Band


def make(name, losses, **options):
    with unilog.start([], name=name, capture=(), reduce={"tokens": "total"}, **options) as run:
        for loss in losses:
            run.log({"loss": loss, "tokens": 10})
    return run


@pytest.fixture
def plot(monkeypatch):
    def call(*arguments):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))
        printed("plot", *arguments)
        return figures[0]

    return call


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_fifty_runs_have_fifty_colours_and_a_whole_legend(plot):
    run = make("_$a^{ with a name of some length", [2, 1], id="0")
    for number in range(1, 50):
        shutil.copytree(run.dir, run.dir.with_name(str(number)))
    figure = plot("runs", "-m", "loss")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert len({line.get_color() for line in axes.lines}) == len(set(legend(figure))) == 50
    box = figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= figure.bbox.x1 and box.y1 < axes.get_tightbbox().y0
    assert axes.bbox.height > 3 * figure.dpi


def test_a_group_is_its_mean_with_a_band_and_dotted_where_a_run_has_ended(plot):
    make("a", [1, 2, 3], group="folds", hparams={"lr": 1})
    make("b", [3, 6], group="folds", hparams={"lr": 2})
    make("_c", [9, 9], hparams={"lr": 2})
    figure = plot("runs", "--x", "tokens")
    (axes,) = figure.axes
    whole, partial, alone = axes.lines
    assert legend(figure) == ["folds (mean of 2)", "_c"] and axes.get_xlabel() == "tokens"
    np.testing.assert_equal(whole.get_xydata(), [[10, 2], [20, 4], [30, math.nan]])
    np.testing.assert_equal(partial.get_xydata(), [[10, math.nan], [20, 4], [30, 3]])
    assert partial.get_linestyle() == ":" and list(alone.get_ydata()) == [9, 9]
    corners = set(map(tuple, axes.collections[0].get_paths()[0].vertices))
    assert corners == {(10, 1), (10, 3), (20, 2), (20, 6), (30, 3)}
    assert legend(plot("runs", "--each", "--where", "group=folds"))[:2] == ["a", "b"]
    assert legend(plot("runs", "--group-by", "lr", "--sort=-lr")) == ["lr=2 (mean of 2)", "lr=1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "los"], "Near names: train/loss"),
        (["--x", "token"], "Near names: train/tokens"),
        (["--where", "loss>5"], "matches"),
    ],
)
def test_a_wrong_name_lists_near_ones(plot, arguments, message):
    make("a", [1])
    with pytest.raises(ValueError, match=message):
        plot("a", *arguments)


@given(st.lists(st.integers(1, 3_000), min_size=1, max_size=4), st.integers(0, 2**32))
def test_a_band_holds_every_extreme_and_its_own_mean(lengths, seed):
    random = np.random.default_rng(seed)
    curves = [(np.sort(random.integers(0, 5_000, n)).astype(float), random.standard_cauchy(n)) for n in lengths]
    band = Band.across(Band.of_curve(*curve) for curve in curves)
    assert len(band.positions) <= 1_000 and (np.diff(band.positions) > 0).all()
    assert band.lowest.min() == min(values.min() for _, values in curves)
    assert band.highest.max() == max(values.max() for _, values in curves)
    assert (band.lowest <= band.mean + 1e-6).all() and (band.mean <= band.highest + 1e-6).all()
    assert band.positions[0] == min(x[0] for x, _ in curves) and band.positions[-1] == max(x[-1] for x, _ in curves)
