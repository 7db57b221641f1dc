"""The page in a real browser, and the same summary as text."""

import re
import shutil
from pathlib import Path

import pytest

from ddpwatch.cli import main
from ddpwatch.core.ranks import ranks_of
from tests.browser import DESKTOP, PHONE, chromium, first_screen, opened
from tests.outputs import jobs
from tests.outputs.stories import Story, month
from tests.ranks import ROOT, run_ranks

QUESTIONS = ("headline", "Since when", "Why", "Which device", "Restart from")
IN_SYNC, NO_SUSPECT = "The replicas were in sync and finite", "None is suspected"
SLOWER = (
    "Not healthy: the replicas diverged",
    "First seen at step 35",
    "param_groups[0].lr differed in steps 35 to 40, at first: ...",
    "Rank 1 on node-b, cpu",
    "diverged-out.ddpwatch-last-good/step-20.pt",
)
ANSWERS = {
    "healthy": ("Healthy", "No fault in this run", IN_SYNC, NO_SUSPECT, "healthy-out/step-40.pt"),
    "diverged": SLOWER,
    "restarted": (
        "Healthy",
        "No fault in this run",
        IN_SYNC,
        NO_SUSPECT,
        "restarted-out/step-80.pt",
    ),
    "nan": (
        "Not healthy: NaN or Inf in the weights",
        "After step 20, by step 30",
        "NaN or Inf in ...",
        "None stands out",
        "nan-out.ddpwatch-last-good/step-20.pt",
    ),
    "repaired": (
        "Healthy",
        "No fault since step 30",
        IN_SYNC,
        NO_SUSPECT,
        "repaired-out/step-40.pt",
    ),
    "misled": (
        "Not healthy: the resume failed",
        "The resume at step 40",
        "The resume FAILED: misled-out/step-40.pt was SAVED DURING A FAULT.",
        "None stands out",
        "misled-out.ddpwatch-last-good/step-20.pt",
    ),
    "unloaded": (
        "Not healthy: the resume failed",
        "The resume at step 20",
        "The resume FAILED: ...",
        "None stands out",
        "The checkpoint that ddpwatch last-good finds",
    ),
    "careless": (
        "Not known: it may have resumed from a faulty step",
        "Its start",
        "Its weights may hold the fault of run 1.",
        NO_SUSPECT,
        "careless-out.ddpwatch-last-good/step-20.pt",
    ),
    "crashed": (
        "Needs attention: the run ended with an error",
        "Step 5",
        "It ended with MemoryError.",
        NO_SUSPECT,
        "A checkpoint of step ... or earlier",
    ),
    "same-batch": (
        "Needs attention: a warning is in force",
        "Step 10",
        "Ranks 0-2 computed the same gradients...",
        NO_SUSPECT,
        "same-batch-out/step-20.pt",
    ),
    "sharded": (
        "Healthy",
        "No fault in this run",
        IN_SYNC,
        NO_SUSPECT,
        "A checkpoint of step 20 or earlier",
    ),
    "ignored": (
        "Not known: the last check proved too little",
        "Step 0",
        "Nothing to compare at step 20...",
        NO_SUSPECT,
        "ignored-out/step-20.pt",
    ),
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(jobs.all_of_them, 3, folder=(folder := tmp_path_factory.mktemp("jobs")))
    return folder


def pattern(words):
    return ".*?".join(map(re.escape, words.split("...")))


@pytest.mark.parametrize(
    ("name", "viewport"),
    [*((name, PHONE) for name in ANSWERS), *((name, DESKTOP) for name in ("healthy", "nan"))],
)
def test_the_first_screen_answers_five_questions(browser, folder, name, viewport):
    with opened(browser, folder / name, viewport) as page:
        seen = first_screen(page)
    assert tuple(seen) == QUESTIONS
    for found, expected in zip(seen.values(), ANSWERS[name], strict=True):
        assert re.fullmatch(pattern(expected), found.replace(f"{folder}/", ""))


@pytest.mark.parametrize("name", ANSWERS)
def test_the_text_gives_the_same_answers_before_the_newest_incident(folder, name, capsys):
    assert main(["report", str(folder / name)]) == 0
    summary, _, incident = capsys.readouterr().out.partition("\nThe newest incident\nddpwatch: ")
    words = " ".join(summary.replace(f"{folder}/", "").split())
    assert re.match(".*?".join(map(pattern, ANSWERS[name])), words)
    assert bool(incident) == (
        name not in ("healthy", "same-batch", "sharded", "ignored", "crashed")
    )
    assert "secret" not in summary


def test_after_a_restart_the_first_screen_still_tells_the_incident(browser, folder):
    with opened(browser, folder / "restarted") as page:
        seen = first_screen(page, "earlier")
        assert (seen["When"], seen["Which device"]) == (SLOWER[1], SLOWER[3])
        assert "restarted-out/step-20.pt, verified" in page.inner_text("#earlier")
        assert page.locator(".notice").count() == 0
        first, second = (
            [mark.get_attribute("class") for mark in lane.locator(".bar, .mark").all()]
            for lane in page.locator(".lane").all()
        )
        saves = ["mark saved-healthy", *["mark saved-faulty"] * 2]
        assert first == ["bar healthy", "bar fault", *saves, "mark incident"]
        assert second == ["bar healthy", "mark restart", *["mark saved-healthy"] * 3]
        assert page.inner_text(".peak").startswith("run 1: ")
        assert {tuple(cell[0] for cell in row) for row in grid(page).values()} == {("=", "≠", "=")}


def test_a_repair_is_on_the_timeline_and_among_the_events(browser, folder):
    with opened(browser, folder / "repaired") as page:
        assert page.locator(".lane .repair").count() == 1
        assert "Repaired rank 2 (node-c, cpu) from rank 0" in page.inner_text("#earlier")
        kinds = page.locator("#events td[class]").all_inner_texts()
        assert kinds == ["start", "fault", "recovery", "repair", "end"]


def test_it_says_what_was_not_covered(browser, folder):
    with opened(browser, folder / "ignored") as page:
        assert "matched by ignore=: 4 tensors" in page.inner_text("#not-covered")
    with opened(browser, folder / "sharded") as page:
        assert "5 steps after the last check went unchecked" in page.inner_text("#not-covered")


def grid(page):
    rows = page.locator(".map tr").all()[1:]
    return {row.locator("th").inner_text(): row.locator("td").all_inner_texts() for row in rows}


def columns(page):
    return page.locator(".map th[scope=col]").all_inner_texts()


CONTRASTS = """[...document.querySelectorAll("body *")].filter(e => e.innerText?.trim()).map(e => {
    const light = color => color.match(/[\\d.]+/g).slice(0, 3).map(v => v / 255)
        .map(v => v <= .04045 ? v / 12.92 : ((v + .055) / 1.055) ** 2.4)
        .reduce((sum, v, n) => sum + v * [.2126, .7152, .0722][n], .05);
    let back = e;
    while (getComputedStyle(back).backgroundColor == "rgba(0, 0, 0, 0)") back = back.parentElement;
    const ratio = light(getComputedStyle(e).color) / light(getComputedStyle(back).backgroundColor);
    return Math.max(ratio, 1 / ratio);
})"""
SHAPES = """[...document.querySelectorAll(".legend i")].map(getComputedStyle).map(s =>
    [s.height, s.borderRadius, s.borderStyle, s.clipPath, s.transform].join()
)"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_can_be_read_in_either_scheme_and_without_colour(browser, folder, scheme):
    with opened(browser, folder / "misled", color_scheme=scheme) as page:
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (scheme == "light")
        assert min(page.evaluate(CONTRASTS)) >= 4.5
        shapes = page.evaluate(SHAPES)
        assert len(set(shapes)) == len(shapes) >= 6


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_one_odd_rank_of_16384_has_a_column_of_its_own(browser, tmp_path, viewport):
    Story(tmp_path / "large", 16_384).check(3).diverge([4711], 60_000, listed=16).end()
    with opened(browser, tmp_path / "large", viewport) as page:
        assert first_screen(page)["Which device"] == "Rank 4711 on node-588, cuda:7"
        assert "GPU-00001267-7d0e-4b39-9c47-2e6a0d83b1f4" in page.inner_text("#answers")
        assert columns(page) == ["rank 4711", "ranks 0-4710, 4712-16383"]
        assert grid(page)["model.layers.0.self_attn.q_proj.weight"] == ["≠ 2e-02", "="]
        assert "60,000 of 60,000 compared tensors differed" in page.inner_text("#map")


def test_many_layers_and_scattered_ranks_share_rows_and_columns(browser, tmp_path):
    story = Story(tmp_path / "scattered", 64).check().diverge(list(range(0, 64, 5)), 512).end()
    with opened(browser, tmp_path / "scattered") as page:
        assert first_screen(page)["Which device"] == "13 ranks may be at fault"
        assert columns(page)[0] == "ranks 0, 5, ..., 60"
        assert list(grid(page))[:2] == [
            f"model.layers.{n}.* to model.layers.{n + 3}.*" for n in (0, 4)
        ]
        assert len(grid(page)) == 32
    assert not any(story.diagnostics.errors.values())


def test_two_ranks_accuse_neither(browser, tmp_path):
    cohorts = ranks_of([0]), ranks_of([1])
    Story(tmp_path / "pair", 2).check().diverge([0, 1], 10, cohorts=cohorts).end()
    with opened(browser, tmp_path / "pair", PHONE) as page:
        assert first_screen(page)["Which device"] == "None stands out"
        assert all(cell.startswith("≠") for row in grid(page).values() for cell in row)


def test_names_and_paths_stay_text(browser, tmp_path):
    name = '<img src=x onerror=alert(1)>"</style><script>`a`{{ 7*7 }}\n\udcff'
    story = Story(tmp_path / "<b>&", 3).check().save(tmp_path / '<i>"`x`.pt')
    story.diverge([1], name=name).end()
    with opened(browser, tmp_path / "<b>&") as page:
        shown = '<img src=x onerror=alert(1)>"</style><script>`a`{{ 7*7 }}\\n\\udcff'
        assert shown in first_screen(page)["Why"] and list(grid(page)) == [shown]
        assert first_screen(page)["Restart from"].endswith('/<i>"`x`.pt')
        assert page.locator("img, script, footer b, td i").count() == 0


@pytest.mark.parametrize(
    ("stored", "device", "restart"),
    [
        ("outputs/format-1", "Rank 0 on ...", "A checkpoint of step 3 or earlier"),
        # These have two ranks and NaN, which may have been there when they were last in sync.
        ("compatibility/fc8ce9b/report-first", "None stands out", "No step is proved good"),
        ("compatibility/2ab2fd3/report-first", "None stands out", "No step is proved good"),
    ],
)
def test_an_earlier_releases_report_gives_a_page(browser, tmp_path, stored, device, restart):
    (folder := tmp_path / "old").mkdir()
    shutil.copy(ROOT / f"tests/{stored}.json", folder / "step-1.json")
    with opened(browser, folder) as page:
        seen = first_screen(page)
        assert (seen["headline"], seen["Restart from"]) == (SLOWER[0], restart)
        assert "param_groups[0].lr" in seen["Why"]
        assert re.fullmatch(pattern(device), seen["Which device"])
        assert "what followed is not known" in page.inner_text("header")
        assert len(grid(page)) >= 4


def test_a_month_with_many_restarts_gives_a_small_page(browser, tmp_path):
    month(tmp_path / "month", checks=3000, runs=30, ranks=64)
    with opened(browser, tmp_path / "month", PHONE) as page:
        assert first_screen(page)["Restart from"].endswith("/step-288000")
        assert page.locator(".lane").count() == 30
    assert Path(tmp_path, "month.html").stat().st_size < 300_000
