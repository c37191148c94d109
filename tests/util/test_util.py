from concurrent.futures import ThreadPoolExecutor

from unilog.util.notices import Notices, describe
from unilog.util.paths import write_whole
from unilog.util.text import as_csv


def test_a_flood_of_one_sort_hides_no_other_and_is_counted(warnings):
    notices = Notices()
    for number in [*range(1_200), *range(1_200)]:
        notices.warn(("nonfinite", number), f"Layer {number} is nan.")
    notices.skipped("confusion", "it is no number")
    notices.problem("disk", "The disk is full.")
    notices.report_held_back()
    assert warnings()[99:] == [
        "Layer 99 is nan.",
        "Layer 100 is nan. Further warnings of this sort are held back.",
        "Skipped 'confusion': it is no number.",
        "The disk is full.",
        "Warnings held back: 1,099, such as: Layer 1199 is nan.",
    ]


def test_a_flood_of_sorts_hides_no_later_warning(warnings):
    notices = Notices()
    for number in range(1_100):
        notices.warn(str(number), "One of many.")
    notices.warn("disk", "The disk is full.")
    notices.warn("disk", "The disk is full.")
    assert warnings()[-2:] == ["One of many.", "The disk is full."]


def test_an_error_is_masked_before_it_is_cut():
    assert "hunter2" not in describe(OSError("x" * 380 + " pg://me:hunter2hunter2@host"))


def test_writers_of_one_path_neither_fail_nor_mix(tmp_path):
    path = tmp_path / ("n" * 255)

    def write_and_read(number):
        write_whole(path, bytes([number]) * 50_000)
        return path.read_bytes()

    with ThreadPoolExecutor(8) as pool:
        for data in pool.map(write_and_read, range(200)):
            assert data == data[:1] * 50_000
    assert list(tmp_path.iterdir()) == [path]


def test_near_names_are_found_among_thousands_and_for_a_word_of_any_length():
    from unilog.util.text import nearest

    known = [f"gradients/layers.{number}.weight" for number in range(2_000)]
    assert nearest("gradeints/layers.1234.weight", known, 1) == [known[1234]]
    assert nearest("x" * 100_000, known, 3) == []


def test_a_nul_in_a_cell_is_escaped():
    assert as_csv([["a\0b", 1]]) == "a\\x00b,1\n"
