import io
import math
import tracemalloc
import wave

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.figure import Figure
from pydantic import TypeAdapter, ValidationError

import unilog
from unilog import Audio, File, Histogram, Image, Table, Video
from unilog.loggables.histograms.kind import histograms_of

PICTURE = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def pixels(*arguments, **options):
    return np.asarray(Image(*arguments, **options).to_pil())


def test_one_picture_in_any_form_gives_the_same_pixels(tmp_path):
    PIL.Image.fromarray(PICTURE).save(path := tmp_path / "a.png")
    chw = torch.tensor(PICTURE).permute(2, 0, 1) / 255
    for form in (PICTURE, chw, chw.numpy(), chw * 2 - 1, PICTURE.astype(float), jnp.array(PICTURE), path, str(path)):
        assert np.array_equal(pixels(form), PICTURE)
    assert np.array_equal(pixels(PIL.Image.fromarray(PICTURE)), PICTURE)


def test_grey_rgba_bool_and_figures():
    rgba = np.dstack([PICTURE, PICTURE[..., 0]])
    assert np.array_equal(pixels(rgba), rgba)
    assert np.array_equal(pixels(PICTURE[..., 0]), PICTURE[..., 0])
    assert pixels(np.eye(2, dtype=bool)).tolist() == [[255, 0], [0, 255]]
    assert pixels(Figure(figsize=(2, 1), dpi=50)).shape[:2] == (50, 100)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([-2.0, 0.0, 2.0], {}, [0, 128, 255]), ([0, math.nan, 1], {}, [0, 128, 255]), ([0, 0.001], {}, [0, 255]),
        ([0, 3], {}, [0, 255]), ([0.0, 0.5], {"value_range": (0, 2)}, [0, 64]), ([0, 1000.0], {}, [0, 255]),
    ],
)  # fmt: skip
def test_the_range_rule_never_leaves_a_picture_black(values, options, expected):
    assert pixels(np.array([values]), **options).tolist() == [expected]


def test_an_ambiguous_shape_follows_its_library_unless_layout_says_otherwise():
    cube = PICTURE[:3, :3]
    assert np.array_equal(pixels(cube), cube)
    assert np.array_equal(pixels(torch.tensor(cube)), cube.transpose(1, 2, 0))
    assert np.array_equal(pixels(torch.tensor(cube), layout="hwc"), cube)


def test_a_batch_is_one_grid():
    batch = np.stack([PICTURE] * 10)
    grid = pixels(batch)
    assert grid.shape == (12, 70, 3) and np.array_equal(grid[7:, 9:16], PICTURE)
    assert np.array_equal(pixels(torch.tensor(batch).permute(0, 3, 1, 2)), grid)


@pytest.mark.parametrize("bad", [Image(np.zeros(5)), Image("missing.png"), Audio(np.zeros(5)), Table([[1], [1, 2]])])
def test_bad_media_warn_instead_of_raising(bad, warnings):
    with unilog.start([]) as run:
        run.log({"bad": bad, "good": 1})
    assert unilog.read(run.dir).names == ["train/good"]
    assert len(warnings()) == 1 and "'bad'" in warnings()[0]


@pytest.mark.parametrize("library", ["numpy", "torch", "deferred", "jax"])
@given(values=arrays(np.float32, st.integers(0, 300), elements=st.floats(width=32)), bins=st.sampled_from([1, 7, 64]))
def test_histogram_counts_equal_numpys_on_the_same_edges(library, values, bins, request):
    if library == "deferred":
        request.getfixturevalue("deferred")
    if library == "jax":  # one shape, or each example would compile; and XLA treats subnormal numbers as zero
        values, bins = np.resize(np.where(np.abs(values) < 1e-30, 0, values), 50).astype(np.float32), 7
    histogram = Histogram({"numpy": np.array, "jax": jnp.array}.get(library, torch.tensor)(values), bins=bins)
    finite = values[np.isfinite(values)].astype(float)
    assert list(histogram.counts) == np.histogram(finite, histogram.edges)[0].tolist()
    assert sum(histogram.counts) == len(finite) and histogram.nonfinite == len(values) - len(finite)


@given(
    low=st.floats(-1e6, 1e6, width=32),
    span=st.sampled_from([1e-12, 1e-3, 1, 64, 1e7]),
    dtype=st.sampled_from([np.float32, np.float64]),
    bins=st.sampled_from([1, 3, 64, 512]),
)
def test_large_histograms_are_exact_on_and_beside_their_edges(low, span, dtype, bins):
    on_edges = np.linspace(low, low + span, bins + 1).astype(dtype)
    beside = [np.nextafter(on_edges[1:-1], dtype(way)) for way in (-math.inf, math.inf)]
    values = np.resize(np.concatenate([on_edges, *beside, [np.nan]], dtype=dtype), 70_000)
    histogram = Histogram(values, bins=bins)
    assert (
        list(histogram.counts) == np.histogram(values[np.isfinite(values)].astype(float), histogram.edges)[0].tolist()
    )


@given(
    values=st.sampled_from([np.float16, np.float32, np.float64]).flatmap(lambda kind: arrays(kind, st.integers(1, 40))),
    size=st.sampled_from([40, 3_001, 20_003]),
    bins=st.sampled_from([2, 64, 255, 256]),
)
def test_histograms_of_any_range_size_and_precision_are_exact_beside_their_own_edges(values, size, bins):
    finite = values[np.isfinite(values)]
    edges = np.array(Histogram(np.resize(values, size), bins=bins).edges[1:-1]).astype(values.dtype)
    beside = np.concatenate([edges, *(np.nextafter(edges, way) for way in np.array([-np.inf, np.inf], values.dtype))])
    within = beside[(beside >= finite.min(initial=np.inf)) & (beside <= finite.max(initial=-np.inf))]
    values = np.resize(np.concatenate([values, within]), size)
    histogram = Histogram(values, bins=bins)
    finite = values[np.isfinite(values)].astype(float)
    assert list(histogram.counts) == np.histogram(finite, histogram.edges)[0].tolist()
    assert sum(histogram.counts) == len(finite) and histogram.nonfinite == size - len(finite)


@given(
    rows=arrays(np.float32, (4, 12), elements=st.floats(-9, 9, width=32) | st.floats(width=32)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    repeats=st.sampled_from([1, 1_501]),
)
def test_arrays_that_are_binned_together_each_get_their_own_histogram(rows, dtype, repeats):
    tensors = {str(number): row.to(dtype).repeat(repeats) for number, row in enumerate(torch.tensor(rows))}
    tensors |= {"grid": torch.arange(12.0 * repeats).to(dtype), "empty": torch.zeros(0), "whole": torch.arange(12)}
    found = histograms_of(tensors.items())
    assert found.keys() == tensors.keys()
    for name, histogram in found.items():
        finite = tensors[name][tensors[name].isfinite()].double().numpy()
        assert list(histogram.counts) == np.histogram(finite, histogram.edges)[0].tolist()
        assert sum(histogram.counts) == len(finite) and histogram.nonfinite == len(tensors[name]) - len(finite)
        if len(finite):
            assert (histogram.min, histogram.max) == (finite.min(), finite.max())
            close = pytest.approx((finite.mean(), finite.std()), rel=1e-4, abs=1e-4 * np.ptp(finite))
            assert (histogram.mean, histogram.std) == close


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("threads", ["start", "are refused"])
def test_a_histogram_that_several_cores_share_is_exact(dtype, threads, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    if threads == "are refused":
        monkeypatch.setattr("unilog.util.threads.start_thread", lambda name, work: None)
    values = torch.randn(2_200_003, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[:600_000] = math.nan
    values[[1_000_000, -1]] = math.inf
    histogram = Histogram(values)
    finite = values[values.isfinite()].double().numpy()
    assert list(histogram.counts) == np.histogram(finite, histogram.edges)[0].tolist()
    assert (histogram.min, histogram.max, histogram.nonfinite) == (finite.min(), finite.max(), 600_002)
    assert (histogram.mean, histogram.std) == pytest.approx((finite.mean(), finite.std()), abs=1e-5)


@pytest.mark.parametrize("path", ["host", "deferred"])
def test_histogram_moments_across_chunks(path, request):
    if path == "deferred":
        request.getfixturevalue("deferred")
    values = torch.randn(1_100, 500, generator=torch.Generator().manual_seed(0)).T * 3 + 1000
    histogram, exact = Histogram(values), values.double().numpy()
    assert list(histogram.counts) == np.histogram(exact, histogram.edges)[0].tolist()
    assert (histogram.min, histogram.max) == (exact.min(), exact.max())
    assert (histogram.mean, histogram.std) == pytest.approx((exact.mean(), exact.std()), rel=1e-4)


@pytest.mark.parametrize(
    ("values", "binned", "others"),
    [
        ([], 0, 0), (None, 0, 0), ([2.0] * 4, 4, 0), ([math.nan] * 3, 0, 3), ([1, math.inf], 1, 1),
        (torch.arange(9), 9, 0), (torch.ones(9, dtype=torch.bfloat16), 9, 0), (np.array([True, False]), 2, 0),
        (torch.sparse_coo_tensor([[5], [7]], [3.0], (10**6, 10**6), check_invariants=True), 10**12, 0),
    ],
    ids=range(9),
)  # fmt: skip
def test_a_histogram_of_odd_data_never_raises(values, binned, others):
    histogram = Histogram(values)
    assert (sum(histogram.counts), histogram.nonfinite) == (binned, others)


def test_audio_video_table_and_file(tmp_path):
    with wave.open(io.BytesIO(Audio(torch.tensor([[0, 1, -1], [0, 0.5, 0]]), 8000).data)) as sound:
        assert (sound.getnchannels(), sound.getframerate()) == (2, 8000)
        assert np.frombuffer(sound.readframes(3), "<i2").tolist() == [0, 0, 32767, 16384, -32767, 0]
    assert PIL.Image.open(io.BytesIO(Video(np.stack([PICTURE, 255 - PICTURE])).data)).n_frames == 2
    assert Table({"a": [1], "b": ["=x"]}) == Table([{"a": 1, "b": "=x"}]) == Table([[1, "=x"]], ["a", "b"])
    assert Table({"a": [-1], "b": ["=x"]}).to_csv().split() == ["a,b", "-1,'=x"]
    (path := tmp_path / "notes.txt").write_text("first")
    file = File(path)
    path.write_text("second")
    assert (file.name, file.data) == ("notes.txt", b"first")


def test_loggables_are_frozen_models_in_one_tagged_union():
    adapter = TypeAdapter(unilog.Loggable)
    values = [unilog.Scalar(1), unilog.Text("hi"), Histogram([1, 2]), Image(PICTURE), unilog.HParams({"a": 1})]
    for value in [*values, Audio([0.0], 8), Video(PICTURE[None]), Table([[1]]), File(b"x", "a.txt")]:
        assert adapter.validate_json(adapter.dump_json(value)) == value
        with pytest.raises(ValidationError):
            value.kind = "other"


MASK = np.arange(6).repeat(6).reshape(6, 6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("batch", [(), (1,), (3,), (4,), (5,), (2, 1)])
def test_the_classes_of_a_mask_are_spread_from_black_to_white(dtype, batch):
    masks = np.broadcast_to(MASK, (*batch, 6, 6)).astype(dtype)
    for form in (masks, torch.tensor(masks)):
        assert pixels(form)[:, -1].tolist() == [0, 51, 102, 153, 204, 255]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0, 1, 2, 255], [0, 85, 170, 255]), ([-100, 0, 1, 2], [0, 85, 170, 255]), ([0, 17, 51], [0, 85, 255])],
)
def test_ignored_pixels_and_high_class_numbers_leave_a_mask_visible(labels, expected):
    mask = np.array(labels).repeat(20).reshape(-1, 20)
    assert pixels(mask)[:, 0].tolist() == expected


def test_a_mask_is_visible_as_a_pil_image_too_and_dim_photographs_are_left_alone():
    mask = MASK.astype(np.uint8)
    assert np.array_equal(pixels(PIL.Image.fromarray(mask)), pixels(mask))
    assert np.array_equal(pixels(mask, value_range=(0, 255)), mask)
    for dim in (PICTURE // 16, PICTURE[..., 0] // 4, np.full((2, 2), 7, np.uint8)):
        assert np.array_equal(pixels(dim), dim)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_a_mask_takes_only_a_few_times_its_own_memory(dtype):
    mask = np.eye(2_000, dtype=dtype)
    pixels(MASK)  # imports are not to be counted
    tracemalloc.start()
    try:
        assert Image(mask).width == 2_000
        assert tracemalloc.get_traced_memory()[1] < 5 * mask.nbytes
    finally:
        tracemalloc.stop()
