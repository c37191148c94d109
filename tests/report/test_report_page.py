"""Uses a report in headless Chromium, with the network off."""

import math
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from support.reports import write_report

import unilog

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><!--<img src=x onerror="window.ran=1"><b>bold</b> <a href="x">%{y}</a> $x &amp;'
NAMES = ["trial-10", "trial-9", "diverged", MARKUP]
STEPS = np.arange(1, 101)

pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH: apt-get install chromium"),
    pytest.mark.xdist_group("chromium"),
]


def loss_of(number):
    loss = (number + 1) / STEPS
    if NAMES[number] == "diverged":
        loss[[49, 59, 69, 79]] = math.nan, math.inf, -1, 1000
        loss[-1] = math.nan
    return loss


class Page:
    """An open report, and all that it has asked for or complained of."""

    def __init__(self, tab, path):
        self.tab = tab
        self.complaints = []
        self.requests = []
        tab.on("pageerror", lambda error: self.complaints.append(str(error)))
        tab.on("console", lambda message: self.complaints.append(message.text))
        tab.on("request", lambda request: self.requests.append(request.url))
        tab.goto(path.absolute().as_uri())
        self.settle()

    def settle(self):
        self.tab.wait_for_selector("#page", state="visible")
        self.tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        self.tab.wait_for_selector("#sections:not([aria-busy=true])")

    def click(self, selector):
        self.tab.click(selector)
        self.settle()

    def fill(self, selector, text):
        self.tab.fill(selector, text)
        self.settle()

    def texts(self, selector):
        return self.tab.locator(f"{selector}:visible").all_text_contents()

    def only(self, query):
        """The one card that a search finds."""
        self.fill("#search", query)
        card = self.tab.locator(".card")
        card.scroll_into_view_if_needed()
        self.settle()
        return card

    def chart(self, expression):
        return self.tab.locator(".chart").evaluate(f"chart => chart.{expression}")

    def lines(self, axis="x"):
        return [trace["y"] for trace in self.chart("data") if trace["xaxis"] == axis and "yaxis" not in trace]

    def pixel(self, x, y):
        box = self.tab.locator(".nsewdrag").first.bounding_box()
        (left, right), (low, high) = self.chart("layout.xaxis.range"), self.chart("layout.yaxis.range")
        return box["x"] + box["width"] * (x - left) / (right - left), box["y"] + box["height"] * (high - y) / (
            high - low
        )


@pytest.fixture(scope="module")
def opened():
    """Opens a file in the module's one browser."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])

        @contextmanager
        def open_file(path, **device):
            with browser.new_context(offline=True, **{"viewport": {"width": 1300, "height": 900}, **device}) as context:
                yield Page(context.new_page(), path)

        yield open_file
        browser.close()


@pytest.fixture(scope="module")
def sweep(opened, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for number, name in enumerate(NAMES):
        hparams = {"lr": [0.1, 1e-5, 0.1, 0.003][number], "depth": 4, MARKUP: MARKUP + str(number)}
        with unilog.start([], dir=folder, name=name, hparams=hparams, capture=()) as run:
            for half, losses in enumerate(loss_of(number).reshape(2, 50)):
                run.log_steps({"loss": losses, f"odd {MARKUP}": np.ones(50)})
                run.log({"loss": 2.0 + number - half}, phase="val")
                run.log({"sample": unilog.Image(np.zeros((8, 10 + half))), "says": MARKUP})
                run.log({"weights": unilog.Histogram([*np.linspace(0, 1 + half + number, 1001), math.nan])})
                run.log({"zeros": unilog.Histogram(np.zeros(9))})
            run.log({"system/cpu": 5}, phase=None)
    report = write_report(folder, "--title", MARKUP, output=folder / "report.html")
    with opened(report.path) as page:
        page.sections_at_first = page.texts(".section[open] h2")
        yield page


@pytest.fixture
def page(sweep):
    yield sweep
    assert sweep.complaints == []
    assert [url for url in sweep.requests if not url.startswith(("blob:", "data:"))] == [sweep.tab.url]


def test_training_is_drawn_beside_validation_with_its_true_values(page):
    page.only("val_loss")
    assert page.lines("x")[:2] == [loss_of(0).tolist(), loss_of(1).tolist()]
    assert page.lines("x2") == [[2, 1], [3, 2], [4, 3], [5, 4]]
    assert page.tab.locator(".chart .scatterlayer path.js-line").count() >= 8
    page.click("#beside")
    assert len(page.lines("x")) == 8
    page.click("#phases button:has-text('train')")
    assert page.lines("x") == [[2, 1], [3, 2], [4, 3], [5, 4]]
    page.click("#phases button:has-text('train')")
    page.click("#beside")


def test_the_table_sorts_with_nan_last(page):
    page.only("loss")
    assert page.texts("thead button")[3:6] == ["lr", MARKUP, "val/loss"]
    page.click("thead button:text-is('train/loss')")
    assert page.texts("tbody th") == ["trial-10", "trial-9", MARKUP, "diverged"]
    page.click("thead button:text-is('train/loss')")
    assert page.texts("tbody th") == page.texts("#run-list label") == [MARKUP, "trial-9", "trial-10", "diverged"]
    page.click("thead button:text-is('run')")
    assert page.texts("tbody th")[-2:] == ["trial-9", "trial-10"]
    page.click("thead button:text-is('lr')")
    assert page.texts("tbody td:nth-child(4)") == ["1e-5", "0.003", "0.1", "0.1"]


def test_runs_are_switched_filtered_and_coloured(page):
    page.only("loss")
    page.click("tbody tr:has-text('trial-9') input")
    assert page.lines("x2") == [[2, 1], [4, 3], [5, 4]]
    assert not page.tab.is_checked("#run-list li:has-text('trial-9') input")
    page.click("#run-list li:has-text('trial-9') button")
    assert page.lines("x2") == [[3, 2]]
    page.click("#show-none")
    assert page.texts(".remarks") == ["No run that has this is switched on."]
    page.click("#show-all")
    page.fill("#run-filter", "LR = 1e-1")
    assert page.lines("x2") == [[2, 1], [4, 3]]
    page.fill("#run-filter", "")
    page.tab.select_option("#colour-by", "lr")
    page.settle()
    colours = [trace["line"]["color"] for trace in page.chart("data") if trace["xaxis"] == "x2"]
    assert colours[0] == colours[2] and len(set(colours)) == 3


def test_nan_and_infinity_are_gaps_with_marks_and_a_remark(page):
    page.only("loss")
    assert [step for step, value in enumerate(page.lines()[2], 1) if value is None] == [50, 60, 100]
    marks = {trace["marker"]["symbol"]: trace["x"] for trace in page.chart("data") if "yaxis" in trace}
    assert marks == {"x": [50, 100], "triangle-up": [60]}
    assert page.texts(".remarks p") == [
        "✕ NaN at 2 points in diverged, first at step 50.",
        "▲ +∞ at 1 point in diverged, first at step 60.",
    ]


def test_log_scale_and_clipping_say_what_they_hide(page):
    page.only("loss")
    assert page.chart("layout.yaxis.range[1]") > 1000
    page.click("#log")
    assert page.chart("layout.yaxis.type") == "log" and 3 < page.chart("layout.yaxis.range[1]") < 4
    assert page.lines()[2][69] is None and "Values of 0 or less are gaps on a log scale." in page.texts(".remarks p")
    page.click("#log")
    page.click("#clip")
    assert page.chart("layout.yaxis.range[1]") < 10 and page.texts(".remarks p")[-1].startswith("Clipped: ")
    page.click("#clip")


def test_a_drag_zooms_all_curves_and_a_double_click_goes_back(page):
    page.only("loss")
    page.tab.mouse.move(*page.pixel(10, 500))
    page.tab.mouse.down()
    page.tab.mouse.move(*page.pixel(40, 500), steps=3)
    page.tab.mouse.up()
    page.settle()
    assert page.chart("layout.xaxis.range") == pytest.approx([10, 40], abs=1)
    assert page.chart("layout.yaxis.range[1]") < 10
    page.only("odd")
    assert page.chart("layout.xaxis.range") == pytest.approx([10, 40], abs=1)
    page.tab.mouse.dblclick(*page.pixel(20, 1.05))
    page.settle()
    assert page.chart("layout.xaxis.range") == pytest.approx([0, 101], abs=2)


def test_pictures_follow_the_slider(page):
    card = page.only("sample")
    widths = "images => images.map(image => image.naturalWidth)"
    assert card.locator("img").evaluate_all(widths) == [11] * 4 and page.texts(".stepper") == ["step 100"]
    page.fill(".stepper input", "0")
    assert card.locator("img").evaluate_all(widths) == [10] * 4 and page.texts(".stepper") == ["step 50"]


def test_histograms_are_drawn_over_time_for_the_chosen_run(page):
    card = page.only("weights")
    shades, _, median, upper, marks = page.chart("data")
    assert shades["x"] == marks["x"] == [50, 100] and card.locator(".heatmaplayer image").count() == 1
    assert median["y"] == pytest.approx([0.5, 1], abs=0.01) and upper["y"] == pytest.approx([0.95, 1.9], abs=0.01)
    tops = [shades["y"][np.flatnonzero(column)[-1] + 1] for column in shades["z"]]
    assert tops == pytest.approx([1, 2], abs=0.04)
    card.locator("select").select_option(label="diverged")
    page.settle()
    assert page.chart("data[2].y") == pytest.approx([1.5, 2], abs=0.01)
    page.only("zeros")
    assert page.chart("data[3].y") == [0, 0] and np.count_nonzero(page.chart("data[0].z[0]")) == 1


def test_system_series_wait_to_be_asked_for(page):
    assert page.sections_at_first == ["Curves", "Pictures", "Histograms", "Text"]
    page.only("CPU")
    assert page.lines() == [[5]] * 4


def test_users_text_stays_text(page):
    page.only("says")
    assert page.texts("pre") == [MARKUP] * 4
    page.only("odd")
    page.click("#run-list li:has-text('bold') button")
    page.tab.mouse.move(*page.pixel(30, 1), steps=2)
    page.tab.wait_for_selector("#tip")
    assert page.texts("#tip div")[:2] == [MARKUP, f"train/odd {MARKUP}: 1"]
    assert page.tab.title() == MARKUP and page.texts("h1") == [MARKUP] and page.texts("h3") == [f"odd {MARKUP}"]
    assert f"{MARKUP}3" in page.texts("td")
    assert page.tab.locator("a, img[src=x], b:text-is('bold')").count() == 0 and not page.tab.evaluate("window.ran")
    page.click("#show-all")


def test_the_policy_refuses_requests_and_other_scripts(page):
    assert page.tab.evaluate("fetch('data:,text').then(() => 'fetched', () => 'refused')") == "refused"
    page.tab.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    page.settle()
    assert not page.tab.evaluate("window.ran")
    assert any("Content Security Policy" in complaint for complaint in page.complaints)
    page.complaints.clear()


def test_one_long_run_says_that_it_is_thinned_and_is_smoothed_from_all_its_points(opened):
    loss = np.where(np.arange(13_000) % 10 == 3, 10.0, 0.0)
    with unilog.start([], id="long", capture=()) as run:
        run.log_steps({"loss": loss})
        run.log({f"class/{number}": 1 for number in range(70)})
    with opened(write_report("long").path) as page:
        assert not page.tab.is_visible("#sidebar")
        assert "of 13,000 points" in page.texts(".remarks")[0] and "thinned" in page.tab.text_content("#notes")
        page.fill("#smooth", "5")
        raw, smooth = page.lines()
        assert np.mean(raw) > 1.2 and smooth[100:-100] == pytest.approx([1] * (len(smooth) - 200), abs=0.05)
        page.fill("#search", "class/*6")
        assert page.texts("h3")[:2] == ["class/6", "class/16"] and page.texts(".more") == ["Show 4 more"]
        assert page.complaints == []


def test_the_page_tells_of_a_resume_a_fork_and_an_incident_and_marks_the_curves(opened):
    with pytest.raises(KeyError), unilog.start([], id="crashed", capture=()) as run:
        run.log_steps({"loss": np.ones(200)})
        state = run.state_dict()
        run.log_steps({"loss": np.ones(80)})
        raise KeyError
    with unilog.start([], capture=(), spikes=True) as run:
        run.load_state_dict(state)
        for step in range(201, 401):
            run.log({"loss": math.nan if step == 350 else 1.0})
            state = run.state_dict() if step == 300 else state
    with unilog.start([], name="child", capture=(), fork=True) as run:
        run.load_state_dict(state)
        run.log_steps({"loss": [2.0, math.nan, 2.0]})
    with opened(write_report("runs").path) as page:
        resumed, incident, forked = page.texts("#stories li")
        assert "failed at step 280" in resumed and "from step 200" in resumed and "became nan at step 350" in incident
        assert "Forked from crashed at step 300" in forked
        assert page.texts("#table td:nth-child(2)") == ["finished · 1 resume, 1 incident", "finished · fork"]
        page.only("train/loss")
        assert sorted(shape["x0"] for shape in page.chart("layout.shapes")) == [200, 300, 350]
        assert [len(line) for line in page.lines()] == [303, 400]  # the parent lies on top
        assert [text.rpartition(" ")[2] for text in page.texts(".card .remarks p")] == ["302.", "350."]
        assert page.complaints == []


def test_an_axis_that_is_logged_rarely_gives_the_same_curve_and_a_run_without_it_is_named(opened):
    for name, every in (("dense", 1), ("sparse", 100), ("lacking", 1_000)):
        with unilog.start([], id=name, capture=()) as run:
            for step in range(1, 301):
                run.log({"loss": 1 / step, "tokens": 8 * step if step % every == 0 else None})
                run.log({"spread": unilog.Histogram([1, 2]) if step % 150 == 0 else None})
    with opened(write_report("runs", "--x", "tokens").path) as page:
        assert "sparse" in page.texts("#axis-remark")[0] and "lacking" in page.texts("#notes li")[0]
        page.only("train/loss")
        assert page.chart("data[0].x") == pytest.approx(page.chart("data[1].x"))
        page.tab.mouse.move(*page.pixel(8, 1), steps=2)
        page.tab.wait_for_selector("#tip")
        assert page.texts("#tip div")[2:4] == ["tokens 8", "step 1"]
        page.only("spread")
        assert page.chart("data[0].x") == [1200, 2400]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Run 7 peaks highest, and run 13 ends highest."""
    folder = tmp_path_factory.mktemp("many")
    for number in range(14):
        name = f"resnet50-imagenet-cosine-schedule-width{number:02}-augment-strong-seed-1"
        hparams = {"optim": {"lr": [0.01, 0.1][number % 2]}, "width": 10 * number}
        with unilog.start([], dir=folder, name=name, hparams=hparams, capture=()) as run:
            for step, accuracy in enumerate([0.1, 0.99 if number == 7 else 0.2, number / 20], 1):
                run.log({"loss": 1 / step})
                run.log({"acc": accuracy}, phase="val")
    return write_report(folder, output=folder / "report.html").path


def shown_widths(page):
    return [int(name.partition("width")[2][:2]) for name in page.texts("#table tbody tr:not(.off) th")]


def test_a_sweep_is_ranked_by_its_last_or_highest_values_and_filtered_as_by_where(opened, many):
    with opened(many) as page:
        page.click("thead button:text-is('val/acc')")
        page.click("#show-top")
        assert shown_widths(page) == [13, 12, 11, 10, 9]
        page.only("acc")
        colours = {trace["line"]["color"] for trace in page.chart("data")}
        assert len(colours) == len(page.texts(".card .key > span")) == 5 and all(one[0] == "#" for one in colours)
        page.click("#show-all")
        page.tab.select_option("#reading", "highest")
        assert shown_widths(page)[0] == 7 and "0.99 at 2" in page.texts("tbody tr")[0]
        for query, widths in (("lr=0.01 width > 100", [12]), ("val_acc>=0.65", [7, 13]), ("name=*h0[*", [])):
            page.fill("#run-filter", query)
            assert shown_widths(page) == widths
        page.fill("#run-filter", "depth>1")
        assert page.texts("#filter-mistake") == ["The table has no column depth."]
        page.tab.select_option("#colour-by", "optim.lr")
        assert page.texts("#colour-key > span") == ["0.01", "0.1"] and page.complaints == []


def test_on_a_phone_the_table_can_be_read_a_tap_shows_a_value_and_a_swipe_scrolls(opened, many):
    with opened(many, viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True) as page:
        assert page.tab.locator("tbody th").first.bounding_box()["width"] < 160
        assert page.tab.evaluate("document.documentElement.scrollWidth") <= 390
        page.only("train/loss")
        box = page.tab.locator(".chart").bounding_box()
        middle = (box["x"] + box["width"] * 0.55, box["y"] + box["height"] / 2)
        page.tab.touchscreen.tap(*middle)
        assert page.texts("#tip div")[1:3] == ["train/loss: 0.5", "step 2"]
        before = page.tab.evaluate("scrollY"), page.chart("layout.xaxis.range")
        touches = page.tab.context.new_cdp_session(page.tab)
        for kind, down in (("touchStart", 0), ("touchMove", 30), ("touchMove", 60), ("touchMove", 120)):
            touches.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": middle[0], "y": middle[1] + down}]}
            )
        touches.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.settle()
        assert page.tab.evaluate("scrollY") < before[0] and page.chart("layout.xaxis.range") == before[1]


def test_results_and_tables_with_pictures_lie_side_by_side_and_thinned_texts_share_their_steps(opened):
    for name, last in (("تجربة معدل التعلم الصغير جدا", 4_000), ("b", 3_700)):
        with unilog.start([], name=name, capture=()) as run:
            for step in range(10, last + 1, 10):
                run.log({"loss": 1, "says": f"{step} " + "word " * 1_000}, step=step)
            picture = unilog.Image(np.eye(8), masks=np.eye(8, dtype=int), caption=MARKUP)
            run.log({"matrix": unilog.ConfusionMatrix([0, 1], [0, 0]), "overlay": picture}, phase="val")
            run.log({"worst": unilog.Table([[picture, MARKUP, 0.5]], ["picture", MARKUP, "loss"])}, phase="val")
    report = write_report("runs", "--max-mb", 7)
    with opened(report.path) as page:
        assert "cut short" in report.notes and "texts, spread" in report.notes
        assert page.only("matrix").locator("img").count() == 2
        card = page.only("worst")
        assert page.texts(".sheet td")[1:3] == [MARKUP, "0.5"] and card.locator(".sheet img").count() == 2
        card.locator("img").last.click()
        assert page.texts("#enlarged p") == [f"val/worst · b · step 3,700 · {MARKUP}"]
        page.click("#enlarged")
        page.only("says")
        for position in range(0, int(page.tab.get_attribute(".stepper input", "max")) * 8 // 10, 7):
            page.fill(".stepper input", str(position))
            assert len({text.partition(" ")[0] for text in page.texts("pre")}) == 1
        assert page.complaints == [] and not page.tab.evaluate("window.ran")
