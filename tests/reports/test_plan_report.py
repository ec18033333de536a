"""`comet-graph plan` as a table, as JSON and as a page."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from lowering_helpers import parse
from report_cases import residual, saved

from comet_graph.sizes import format_size

LONG = "/encoder/stages/stages.0/blocks/blocks.11/mlp/activation/Relu_output_0"
ODD = "[bold]</td><script>$title\x1b[2J\n"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_table_shows_what_the_json_holds(cli):
    model = residual("m.onnx")
    summary, text = json.loads(cli("plan", model, "--batch", 64, "--json")), cli("plan", model, "--batch", 64)
    for side in ("baseline", "planned"):
        assert f"~{format_size(summary[side]['held_bytes'])}" in text
        assert f"~{format_size(summary[side]['peak_bytes'])}" in text
    rows = [line.split() for line in text.splitlines()]
    for edge in summary["edges"]:
        assert any(
            row[:2] == [edge["name"], "x".join(map(str, edge["shape"]))] and edge["action"] in row for row in rows
        )
    assert f"input batch {format_size(64 * 3 * 16 * 16 * 4)}" in " ".join(text.split())
    assert f"{summary['edges'][0]['reason']}: x" in text


def test_the_curve_marks_this_plan_and_the_alternatives(cli):
    arguments = "plan", residual("m.onnx"), "--batch", 2048
    curve, text = json.loads(cli(*arguments, "--json"))["curve"], cli(*arguments, "--html", "plan.html")
    for key, label in (("planned", "this plan"), ("checkpointing", "checkpointing"), ("plain", "plain PyTorch")):
        size, time = format_size(curve[key]["peak_bytes"]), f"{curve[key]['time']:.2f}x"
        assert any(size in line and time in line and label in line for line in text.splitlines())
        assert any(each.startswith(label) and each.endswith(f"{size}, {time}") for each in Page("plan.html").texts)
    (line,) = (attributes["points"] for tag, attributes in Page("plan.html").tags if tag == "polyline")
    assert len(line.split()) == len(curve["points"]) > 1


def test_names_stay_whole_in_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = residual("m.onnx", {"r2": LONG})
    lines = cli("plan", model, "--error-bound", f"{LONG}=0.125").splitlines()
    assert max(map(len, lines)) <= 80
    assert "0.125 abs" in lines[lines.index(LONG) + 1]


def test_says_which_tensors_do_not_train(cli):
    text = cli("plan", residual("m.onnx"), "--freeze", "w[12]")
    frozen, others = text.split("Frozen: 2 tensors, 792 values")[1].split("Not trained")
    assert "w1" in frozen and "w2" in frozen and "running mean" in others


def test_budget_gives_the_largest_batch(cli):
    model = residual("m.onnx")
    largest = json.loads(cli("plan", model, "--memory-budget", "8MiB", "--json"))["largest_batch"]
    assert f"Largest batch that fits: {largest}" in cli("plan", model, "--memory-budget", "8MiB")
    assert "can't be met" in cli("plan", model, "--memory-budget", "8MiB", "--batch", 100 * largest, code=1)


def test_odd_names_stay_text(cli):
    text = cli("plan", residual("m.onnx", {"r2": ODD, "w2": f"w{ODD}"}), "-v", "--html", "plan.html")
    spelt = r"[bold]</td><script>$title\x1b[2J\n"
    assert spelt in text and "\x1b" not in text
    page = Page("plan.html")
    assert spelt in page.texts
    assert [tag for tag, _ in page.tags].count("script") == 1


def test_page_has_a_bar_for_each_edge_and_loads_nothing(cli):
    summary = json.loads(cli("plan", residual("m.onnx"), "--json"))
    cli("plan", "m.onnx", "--html", "plan.html")
    tags = Page("plan.html").tags
    bars = [attributes["class"] for tag, attributes in tags if attributes.get("style", "").startswith("left:")]
    assert bars == [edge["action"] for edge in summary["edges"]]
    assert [attributes["class"] for tag, attributes in tags if tag == "path"] == ["baseline", "planned"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


@pytest.mark.parametrize("body", ["y = Relu (x)", "y = Identity (x)"])
def test_model_with_nothing_to_save(cli, body):
    model = saved(parse(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}"), "m.onnx")
    assert "reads no activation" in cli("plan", model, "--html", "plan.html")
    assert "Memory timeline" in Path("plan.html").read_text(encoding="utf-8")


def test_page_that_cannot_be_written(cli):
    assert "Can't write" in cli("plan", residual("m.onnx"), "--html", "missing/plan.html", code=1)
