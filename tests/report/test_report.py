"""What `unilog report` puts in its file. test_report_page.py opens one in a browser."""

import io
import math
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reports import write_report

import unilog
from unilog.reading.query.selection import histories_of
from unilog.reading.thinning import LEAST_LIMIT, coarse_to_fine, means, thin
from unilog.report.document import document_of
from unilog.report.gather import Choices
from unilog.report.room import Price, share

ODD = st.sampled_from([math.nan, math.inf, -math.inf])
VALUES = st.lists(st.floats(-1e6, 1e6) | ODD, min_size=1, max_size=300).map(np.array)
LIMITS = st.integers(LEAST_LIMIT, 120)


def start(name, **options):
    return unilog.start([], id=name, name=name, project="p", capture=(), **options)


def with_room(kilobytes):
    """The option that leaves this much beside Plotly and the page."""
    with unilog.start([], dir="other", capture=()):
        pass
    return f"--max-mb={len(document_of(histories_of(['other'], None), Choices(), 1e7).html) / 1e6 + kilobytes / 1e3}"


@given(VALUES, LIMITS)
def test_thinning_keeps_the_ends_and_the_first_of_each_odd_value_within_its_limit(values, limit):
    kept = thin(values, limit).tolist()
    assert kept == sorted(set(kept)) and len(kept) <= limit
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert len(values) > limit or len(kept) == len(values)
    for is_odd in (np.isnan, np.isposinf, np.isneginf):
        assert set(np.flatnonzero(is_odd(values))[:1]) <= set(kept)


@given(VALUES, LIMITS)
def test_near_every_point_thinning_keeps_one_as_high_one_as_low_and_one_as_odd(values, limit):
    kept = thin(values, limit)
    reach = math.ceil(len(values) / ((limit - 2) // (2 if np.isfinite(values).all() else 5)))
    for index, value in enumerate(values):
        near = values[kept[abs(kept - index) < reach]]
        if math.isfinite(value):
            assert near[np.isfinite(near)].min() <= value <= near[np.isfinite(near)].max()
        else:
            assert str(value) in map(str, near)


@given(st.integers(0, 2**32), st.sets(st.integers(0, 99), min_size=1))
def test_spikes_in_a_long_noisy_curve_are_kept(seed, places):
    random = np.random.default_rng(seed)
    values = random.uniform(0, 1, 50_000)
    spikes = [500 * place + random.integers(200) for place in places]
    values[spikes] = random.choice([-2.0, 3.0], len(spikes))
    assert set(spikes) <= set(thin(values, 400))


@given(VALUES, st.integers(1, 40))
def test_means_cover_all_finite_values(values, stretches):
    middles, found = means(np.arange(len(values), dtype=float), values, stretches)
    count = min(stretches, len(values))
    for number, (middle, mean) in enumerate(zip(middles, found, strict=True)):
        first, end = (len(values) * edge // count for edge in (number, number + 1))
        finite = [value for value in values[first:end] if math.isfinite(value)]
        assert first <= middle < end
        assert mean == pytest.approx(sum(finite) / len(finite) if finite else math.nan, abs=1e-6, nan_ok=True)


@given(st.integers(0, 200))
def test_coarse_to_fine_gives_each_index_once_and_the_last_first(length):
    order = list(coarse_to_fine(length))
    assert sorted(order) == list(range(length))
    assert order[:1] == list(range(length))[-1:]


@given(st.floats(0, 20_000), st.lists(st.integers(1, 500), max_size=20))
def test_a_share_is_the_largest_that_fits(room, lengths):
    price = Price(series=50, item=3, least=10, most=300)
    found = share(room, lengths, price)
    assert found.size == sum(50 + 3 * min(length, found.limit) for length in lengths[: found.series]) <= room
    assert found.series == len(lengths) or price.total(lengths[: found.series + 1], 10) > room
    assert found.limit == 300 or price.total(lengths[: found.series], found.limit + 1) > room


def test_values_and_steps_are_exact(capsys):
    values = [0.1, 16_777_217, -1e-300, math.nan, math.inf, 1e300]
    with start("a") as run:
        for step, value in enumerate(values, 2**40):
            run.log({"x": value}, step=step)
        run.log({"x": 7}, phase="val")
    report = write_report("a")
    np.testing.assert_array_equal(report.curve("x"), [range(2**40, 2**40 + 6), values])
    np.testing.assert_array_equal(report.curve("x", phase="val"), [[2**40 + 5], [7]])
    assert report.notes == ""
    assert capsys.readouterr().out.startswith("Wrote report.html (")


def test_the_table_has_what_differs_and_the_results():
    for name, seed, loss in (("a", 2**60 + 1, 0.5), ("b", 3, math.nan)):
        with start(name, hparams={"seed": seed, "depth": 4, "wide": name == "a"}, best={"val/loss": "min"}) as run:
            run.log({"loss": loss, "val_loss": 2})
    report = write_report("runs")
    assert report.columns("hparam") == {"seed": [str(2**60 + 1), 3], "wide": ["True", "False"]}
    assert report.data["shared"] == {"depth": "4"}
    metrics = [("best/val/loss", [2, 2]), ("val/loss", [2, 2]), ("train/loss", [0.5, "NaN"])]
    assert list(report.columns("metric").items()) == metrics


def test_options_choose_runs_series_order_and_axis():
    for name, lr in (("a", 0.1), ("b", 0.2), ("c", 0.3)):
        with start(name, hparams={"lr": lr}, reduce={"tokens": "total"}) as run:
            run.log_steps({"Loss": np.arange(4.0), "tokens": np.full(4, 100)})
    options = ["--where", "lr>0.1", "--sort=-lr", "-m", "loss", "--x", "tokens", "--every", "2", "--title", "Sweep"]
    report = write_report("runs", *options, output="new/folder/Report.HTML")
    assert [run["label"] for run in report.data["runs"]] == ["c", "b"]
    assert list(report.panels) == ["Loss"]
    np.testing.assert_array_equal(report.curve("Loss"), [[200, 400], [0.5, 2.5]])
    assert "<title>Sweep</title>" in report.html and report.data["x"] == "tokens"
    assert "not asked for" in report.notes and "--every 2" in report.notes


def test_system_series_and_large_families_are_folded_away():
    with start("a") as run:
        run.log({"z": 1, "acc": 1, "val_z": 1, "loss": 1, **{f"class/{number}": 1 for number in range(12)}})
        run.log({"system/cpu": 1}, phase=None)
    sections = write_report("a").data["sections"]
    found = [(one["title"], one["folded"], [panel["title"] for panel in one["panels"]]) for one in sections]
    assert found == [
        ("Curves", False, ["loss", "z", "acc"]),
        ("class/", True, [f"class/{number}" for number in range(12)]),
        ("System and speed", True, ["perf/steps_per_second", "system/cpu"]),
    ]
    assert write_report("a", "-m", "system/*").data["sections"][0]["folded"] is False


def test_long_runs_are_thinned_to_the_size_and_keep_their_spikes():
    random = np.random.default_rng(0)
    for name, length in (("long", 6_000), ("short", 50)):
        loss = random.uniform(1, 2, length)
        loss[[17, 31, 40]] = 9, -9, math.nan
        with start(name) as run:
            run.log_steps({"loss": loss})
    option = with_room(30)
    report = write_report("runs", "-m", "loss", option)
    assert report.path.stat().st_size <= float(option.partition("=")[2]) * 1e6
    steps, values = report.curve("loss")
    assert 1_000 < len(steps) < 2_500  # the short run's room went to the long one
    np.testing.assert_array_equal(values, unilog.read("long").array("loss")[1][steps.astype(int) - 1])
    assert {18, 32, 41} <= set(steps)
    assert report.curve("loss", part="means")[1].mean() == pytest.approx(1.5, abs=0.02)
    assert len(report.curve("loss", run=1)[0]) == 50
    assert f"{len(steps) + 50:,} of 6,050 points" in report.notes


def test_data_that_packs_badly_still_fits():
    with start("a") as run:
        for step in range(1, 101):
            run.log({"note": "<" * 300}, step=step)
            run.log({"loss": 1 / step}, step=step)
        run.log_steps({"loss": np.random.default_rng(0).normal(size=4_000)})
    option = with_room(30)
    report = write_report("a", option)
    assert report.path.stat().st_size <= float(option.partition("=")[2]) * 1e6
    assert report.panels["train/note"]["items"][0]["frames"][-1] == {"step": 100, "text": "<" * 300}


def test_series_without_room_are_named_and_the_loss_is_not_among_them():
    with start("a") as run:
        run.log_steps({"loss": np.ones(30), **{f"layer/{number}": np.ones(30) for number in range(200)}})
    report = write_report("a", with_room(40))
    absent = [title for title, panel in report.panels.items() if panel.get("absent")]
    assert len(report.curve("loss")[0]) == 30 and "layer/0" not in absent and "layer/199" in absent
    assert f"{len(absent)} of {len(report.panels)} panels" in report.notes


def test_pictures_are_whole_while_they_fit_and_else_reduced_and_spread():
    random = np.random.default_rng(0)
    with start("a") as run:
        for step in range(1, 10):
            run.log({"sample": unilog.Image(random.integers(0, 256, (30, 800, 3), np.uint8))}, step=step)

    def pictures(report):
        frames = report.panels["train/sample"]["items"][0]["frames"]
        return {one["step"]: report.files[one["offset"] : one["offset"] + one["size"]] for one in frames}

    assert pictures(write_report("a")) == {step: image.data for step, image in unilog.read("a").media("sample")}
    report = write_report("a", with_room(14))
    reduced = pictures(report)
    assert {1, 5, 9} <= reduced.keys() and PIL.Image.open(io.BytesIO(reduced[9])).width == 384
    assert f"{len(reduced)} of 9 pictures" in report.notes


def test_thinned_histograms_keep_the_last_the_widest_and_the_first_with_nan():
    with start("a") as run:
        for step in range(1, 201):
            values = [0, 50 if step == 77 else 1, math.nan if step >= 133 else 0]
            run.log({"w": unilog.Histogram(values)}, step=step)
    report = write_report("a", with_room(5))
    steps = report.histogram_steps("train/w")
    assert {1, 77, 133, 200} <= set(steps) and f"{len(steps)} of 200 histograms" in report.notes


def test_other_kinds_and_missing_pictures_are_said_to_be_left_out():
    with start("a") as run:
        run.log({"loss": 1, "picture": unilog.Image(np.eye(4)), "rows": unilog.Audio(np.zeros(8), 8000)})
    next(Path(run.dir).glob("media/*.png")).unlink()
    report = write_report("a")
    assert "train/rows" in report.notes and "missing or damaged: 1." in report.notes
    assert "--max-mb" not in report.notes


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["a", "-m", "los"], "r.html", "train/loss"),
        (["a", "--where", "status=failed"], "r.html", "None of the 1 runs"),
        (["a", "--x", "tokens"], "r.html", "tokens"),
        (["a", "--max-mb", "1"], "r.html", "--max-mb"),
        (["a"], "r.png", r"\.html"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(arguments, output, message):
    with start("a") as run:
        run.log({"loss": 1})
    with pytest.raises(ValueError, match=message):
        write_report(*arguments, output=output)
    assert not Path(output).exists()


def test_without_plotly_it_names_the_extra(monkeypatch):
    with start("a"):
        pass
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(ImportError, match=r"unilog-ml\[report\]"):
        write_report("a")
