import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from frugal_opt.reports.render import page
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.report import (
    PASSES,
    Budget,
    Findings,
    Moment,
    Report,
    Row,
    Setup,
    Step,
    TensorUsage,
    Usage,
    largest_tensors,
)

STORED = Path(__file__).with_name("profile-v1.json")
HOSTILE = '"></svg></title><script>alert(1)</script><img src=x>&amp;{{ 7 * 7 }}'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def render(tmp_path):
    def render(*arguments):
        page.write_page(tmp_path / "page.html", *arguments)
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return render


def report_of(usage, setup=None, label=""):
    setup = setup or Setup("AdamW")
    return Report(setup.optimizer, "measured", setup, 1, [Step(1, label, (Moment(0, PASSES, usage),))], usage)


def estimate_page(report, folder):
    rows = [Row(report, HOSTILE)] * 2
    findings = Findings(HOSTILE, HOSTILE, rows, [report], [HOSTILE] * 2, Budget(5, 1), {HOSTILE: HOSTILE}, rows)
    page.write_estimate(folder / "page.html", findings, HOSTILE)
    return (folder / "page.html").read_text(encoding="utf-8")


def test_a_stored_profile_loads_and_is_stored_alike():
    data = json.loads(STORED.read_text())
    assert Report.from_dict(data).to_dict() == data


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"steps": []}, "damaged"),
        ({"largest": {"weights": "x"}}, "damaged"),
    ],
)
def test_another_version_or_damage_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        Report.from_dict(json.loads(STORED.read_text()) | change)


@pytest.mark.parametrize("count", [0, 1, 2], ids=["an estimate", "a profile", "profiles"])
def test_every_text_stays_text_and_nothing_is_fetched(count, render, tmp_path):
    report = report_of(Usage(1, 2, 3), label=HOSTILE)
    report.name, report.source, report.notes = HOSTILE, HOSTILE, [HOSTILE]
    report.tensors = [TensorUsage(f"layer.{HOSTILE}", (1,), Usage(1))]
    html = render([report] * count, HOSTILE, HOSTILE) if count else estimate_page(report, tmp_path)
    parsed = Parsed(html)
    assert f"layer.{HOSTILE}" in parsed.text
    assert not {"script", "img", "link"} & {tag for tag, _ in parsed.elements}
    assert not any(word in html for word in ("http:", "https:", "url(", "@import"))


def test_bars_share_one_scale(render):
    parsed = Parsed(render([report_of(Usage(weights=100, state=300)), report_of(Usage(weights=100))], "title"))
    boxes = [(box["class"], float(box["x"]), float(box["width"])) for tag, box in parsed.elements if tag == "rect"]
    assert boxes == [("weights", 0, 250), ("state", 250, 750), ("weights", 0, 250)]


def test_the_timeline_stacks_what_stays_below_what_passes(render):
    report = report_of(Usage(weights=20, state=10))
    report.steps.append(Step(2, "refresh", (Moment(0.5, PASSES, Usage(weights=20, state=10, scratch=20)),)))
    report.largest = report.at_peak
    parsed = Parsed(render([report], "title"))
    outlines = [(path["class"], path["d"]) for tag, path in parsed.elements if tag == "path"]
    # The axis ends at 60 B, which is 300 high.
    assert [outline for outline in outlines if outline[0] != "grid"] == [
        ("scratch", "M0 300H0.0V150.0H750.0V50.0H1000V300Z"),
        ("state", "M0 300H0.0V150.0H750.0V150.0H1000V300Z"),
        ("weights", "M0 300H0.0V200.0H750.0V200.0H1000V300Z"),
        ("divider", "M500.0 0V300"),
    ]
    assert ("b", {"class": "peak flipped", "style": "left:75.0%;top:16.7%"}) in parsed.elements
    assert "60 B50 B40 B30 B20 B10 B0" in parsed.text and "step 1step 2 (refresh)" in parsed.text


def test_a_report_of_nothing_can_be_drawn(render):
    assert "peak 0 B" in render([report_of(Usage())], "title")


def test_layers_that_are_alike_are_listed_once():
    tensors = [TensorUsage(f"layers.{size}.weight", (2, 2), Usage(size)) for size in (1, 3, 2)]
    listed = largest_tensors([*tensors, TensorUsage("heads.0.weight", (2, 2), Usage(9))])
    assert [(tensor.name, tensor.usage.total) for tensor in listed] == [("heads.0.weight", 9), ("layers.*.weight", 3)]


@pytest.mark.parametrize(
    ("usage", "setup", "words"),
    [
        (Usage(4, 4, 8), Setup("AdamW"), "state takes 8 B (50%). To lower that, use frugal_opt.LeanAdamW."),
        (Usage(401, 400, 30), Setup("LeanAdamW"), "call frugal_opt.step_in_backward(optimizer)."),
        (Usage(4, 4), Setup("SGD"), "step_in_backward(optimizer), with an optimizer such as"),
        (Usage(40, 4), Setup("LeanAdamW", in_backward=True), "keep the weights in bfloat16."),
        (Usage(4, activations=9), Setup("AdamW"), "turn on activation checkpointing"),
        (Usage(4, activations=9), Setup("AdamW", checkpointing=True), "that, use smaller passes"),
        (Usage(4, scratch=9), Setup("GaLore"), "projection='power'"),
        (Usage(40, state=4), Setup("LeanAdamW", 2), "Of the rest, optimizer state takes 4 B (9%). To lower that, pass"),
        (Usage(400, 4, 4), Setup("LeanAdamW", 2, "8bit", True), "Only sharding"),
    ],
)
def test_advice_names_a_setting_that_is_not_yet_in_use(usage, setup, words):
    assert words in advice(report_of(usage, setup, "refresh"))
