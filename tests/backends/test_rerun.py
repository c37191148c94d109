"""Rerun's recordings, read back."""

import shutil
from pathlib import Path

from support import stores

import unilog

CLIP = Path(__file__).parents[1] / "support" / "three_frames.mp4"


def recordings(folder):
    from rerun.chunk import RrdReader

    return {one.recording_id for path in folder.glob("rerun/*.rrd") for one in RrdReader(path).recordings()}


def test_clips_show_at_their_step_and_play_in_turn():
    for _ in range(2):
        with unilog.start("rerun", id="a") as run:
            run.log({"x": 1, "video": unilog.Video(CLIP), "words": "after it"})
    found = stores.rerun_rows(run.dir)
    frames = [row for row in found["train/video"] if row.get("VideoFrameReference:timestamp")]
    assert [row["step"] for row in frames if "step" in row] == [1, 2]
    times = [row["clip"] for row in frames if "step" not in row]
    assert len(times) == 6 and times == sorted(set(times))
    assert not any("clip" in row for row in found["train/words"])


def test_a_video_that_rerun_cannot_read_becomes_its_path():
    Path("cut.mp4").write_bytes(CLIP.read_bytes()[:60])
    with unilog.start("rerun") as run:
        run.log({"video": unilog.Video("cut.mp4")})
    assert "is stored as" in str(stores.rerun_rows(run.dir)["train/video"])


def test_a_resumed_run_is_one_recording_and_a_new_run_of_its_id_another():
    for _ in range(2):
        with unilog.start("rerun", id="a") as old:
            old.log({"x": 1})
    (first,) = recordings(old.dir)
    shutil.rmtree(old.dir)
    with unilog.start("rerun", id="a") as new:
        new.log({"x": 1})
    (second,) = recordings(new.dir)
    assert first != second
