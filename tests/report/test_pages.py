import os
import re
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from selenium import webdriver
from selenium.webdriver.common.by import By

from gradclock import BadInput
from gradclock.report import answers, plots, site, style, terminal
from gradclock.report.pages import single_file
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.stats import NOISY, summarise
from support import ROOT, made_up_run

REFERENCES = sorted((ROOT / "reports" / "reference").glob("*/results"))
NASTY = "<img src=x onerror=alert(1)> $a_b$ | [x](y) [bold]"


def mixed(**meta):
    failed = {"method": "func", "status": "crashed", "reason": NASTY}
    return made_up_run(
        [(0.01, {}), (None, failed), (0.0009, {"method": NASTY}), (0.002, {"method": "autograd"})],
        **meta,
    )


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_a_page_sorts_keeps_text_as_text_fits_a_phone_and_follows_dark_mode(browser):
    Path("report.html").write_text(single_file([mixed(name=NASTY)]))
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": False},
    )
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia",
        {"features": [{"name": "prefers-color-scheme", "value": "dark"}]},
    )
    browser.get(Path("report.html").resolve().as_uri())
    assert not browser.find_elements(By.TAG_NAME, "img")
    assert f"func: crashed. {NASTY}" in browser.find_element(By.CLASS_NAME, "remark").text
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert (
        browser.execute_script("return getComputedStyle(document.querySelector('svg text')).fill")
        == "rgb(230, 237, 243)"
    )
    for order in ([NASTY, "autograd", "backward", "func"], ["backward", "autograd", NASTY, "func"]):
        browser.find_element(By.XPATH, "//button[.='time']").click()
        assert [
            cell.get_attribute("textContent")
            for cell in browser.find_elements(By.CSS_SELECTOR, "td:first-child")
        ] == order
    assert browser.get_log("browser") == []


def test_text_stays_text_in_markdown_and_the_terminal():
    site.write([mixed()], Path("out"))
    assert (
        r"\<img src=x onerror=alert(1)\> \$a_b\$ \| \[x\](y)" in Path("out/made-up.md").read_text()
    )
    assert NASTY in terminal.as_text([mixed()])
    assert Path("out/figures/made-up-ratios.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("study", ["", *answers.STUDIES])
@pytest.mark.parametrize(
    ("case", "words"),
    [((0.01, {}), "only backward ran"), ((None, {"status": "timeout"}), "No case ran")],
)
def test_one_case_or_none_still_renders(study, case, words):
    assert words in single_file([made_up_run([case], study=study)])


def test_warnings_stand_beside_the_answer_except_noise():
    noise = f"Here {NOISY} by 4%."
    site.write([mixed(warnings=[noise, *(f"<threads {n}>" for n in range(5))])], Path("out"))
    for page, words in (("index.html", "&lt;threads 2&gt;"), ("README.md", r"\<threads 2\>")):
        text = Path("out", page).read_text().partition("Warnings, failures and notes")[0]
        assert words in text
        assert "The notes have 2 more." in text
        assert noise not in text
    assert noise in Path("out/made-up.md").read_text()


def test_two_machines_are_kept_apart_and_their_ratio_is_unpaired():
    runs = [
        made_up_run([(time, {})], machine=name, noise=0, sweep="one")
        for name, time in (("old", 1), ("new", 3))
    ]
    site.write(runs, Path("out"))
    page = Path("out/index.html").read_text()
    for words in (
        "not taken in turns",
        "CPU: old → new",
        "3.00 (3.00 to 3.00)",
        "takes 1.00 s",
        "takes 3.00 s",
    ):
        assert words in page


def test_a_report_replaces_only_its_own_files():
    site.write([made_up_run([(None, {"status": "wrong"})], name="a")], Path("out"))
    Path("out/b.md").write_text("mine")
    with pytest.raises(BadInput, match="b.md"):
        site.write([made_up_run([(None, {"status": "wrong"})], name="b")], Path("out"))
    site.write([made_up_run([(None, {"status": "wrong"})], name="c")], Path("out"))
    assert sorted(path.name for path in Path("out").glob("?.md")) == ["b.md", "c.md"]


def test_a_crossover_lies_where_the_ratio_passes_one():
    view = View(
        [
            made_up_run(
                [
                    (t, {"method": m, "batch_size": b})
                    for m, b, t in [
                        ("loop", 1, 1),
                        ("loop", 100, 8),
                        ("vmap", 1, 2),
                        ("vmap", 100, 4),
                    ]
                ],
                noise=0,
            )
        ]
    )
    [(size, _)] = plots.crossovers(view, view.find(method="loop"), view.find(method="vmap"))
    assert size == pytest.approx(10)


def test_times_agree_with_ratios_when_the_machine_drifts():
    run = made_up_run([(1, {}), (2, {"layout": "permuted"})], noise=0)
    slow = [
        s._replace(round=s.round + n, seconds=3 * s.seconds) for s in run.samples for n in (9, 99)
    ]
    run.samples += [sample for sample in slow if sample.case == 0]  # the other sat these rounds out
    summarise(run.rows, run.samples)
    assert [(row.median_s, row.ratio) for row in run.rows] == [(3, 1), (2, 2)]
    assert [row.median_s for row in View([run]).rows] == [3, 6]


def test_a_time_does_not_follow_from_a_ratio_that_is_unsure():
    run = made_up_run([(1, {}), (2, {"method": "func"}), (20, {"group": 1})], noise=0)
    run.samples = [
        s._replace(seconds=100) if s.case == 0 and s.worker < 2 else s for s in run.samples
    ]
    summarise(run.rows, run.samples)
    assert [row.median_s for row in View([run]).rows] == [1, 2, 20]


def test_no_plot_cuts_a_label_and_the_index_gives_each_results_threads():
    name = "a_method_with_a_very_long_name " * 3
    runs = [
        made_up_run([(1, {"threads": n}), (2, {"threads": n, "method": name})], name=f"run{n}")
        for n in (1, 4)
    ]
    site.write(runs, Path("out"))
    assert Path("out/figures/run1-ratios.svg").read_text().count("very_long_name") >= 3
    assert all(f"threads {n};" in Path("out/index.html").read_text() for n in (1, 4))


def test_there_are_reference_results():
    assert REFERENCES


@pytest.mark.parametrize("results", REFERENCES, ids=lambda path: path.parent.name)
def test_the_reference_results_still_give_their_committed_report(results):
    site.write(files.load(results), Path("out"))
    for page in results.parent.glob("*.md"):
        assert Path("out", page.name).read_text() == page.read_text()
    for view in View.of(files.load(results)):
        for opening, points in answers.answer(view).parts:
            assert points and len(re.findall(r"(?<![\w.,])\d", opening)) <= 1, opening
    for path in results.rglob("*.json"):
        assert '"/' not in path.read_text()


@pytest.mark.parametrize("results", REFERENCES, ids=lambda path: path.parent.name)
def test_no_label_overlaps_another_or_leaves_its_figure(results):
    for view in View.of(files.load(results)):
        for plot in answers.figures(view):
            with style.drawn(plot) as figure:
                renderer, boxes = FigureCanvasAgg(figure).get_renderer(), []
                figure.draw(renderer)
                texts = [text for legend in figure.legends for text in legend.get_texts()]
                for axes in (a for parent in figure.axes for a in (parent, *parent.child_axes)):
                    texts += axes.texts
                    for axis in (axes.xaxis, axes.yaxis):
                        texts += [
                            axis.label,
                            *(
                                t
                                for tick in axis._update_ticks()
                                for t in (tick.label1, tick.label2)
                            ),
                        ]
                boxes = [
                    (t.get_text(), t.get_window_extent(renderer))
                    for t in texts
                    if t.get_visible() and t.get_text()
                ]
            assert [(a, b) for (a, x), (b, y) in combinations(boxes, 2) if x.overlaps(y)] == [], (
                plot.name
            )
            assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for _, box in boxes), plot.name


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [(1.4, 7, "perhaps slower"), (0.2, 0.9, "perhaps faster"), (0.8, 2, "not clearly different")],
)
def test_an_unclear_ratio_is_worded_as_its_interval_reads(monkeypatch, low, high, words):
    [view] = View.of([made_up_run([(1, {}), (2, {"method": "func"})])])
    found = view.ratio(*view.rows)
    unclear = replace(found, value=(low * high) ** 0.5, low=low, high=high, verdict="unclear")
    monkeypatch.setattr(View, "ratio", lambda *_: unclear)
    assert view.versus(*view.rows, "it").startswith(words)
