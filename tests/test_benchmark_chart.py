import json
from xml.etree import ElementTree

import pytest

chart = pytest.importorskip("benchmarks.chart", exc_type=ModuleNotFoundError)

TIMES = [
    ("decode-64x4k", "baracuda", 730),
    ("decode-64x4k", "fa3", 365),
    ("decode-64x4k", "flashinfer xqa", 400),
    ("prefill-4x4k", "baracuda", 400),
    ("prefill-4x4k", "fa3", 1000),
    ("prefill-4x4k", "torch cudnn", 100),
    ("mixed-2k+128x4k", "fa3", 892),
    ("host-run", "baracuda", 12),
    ("sweep-decode-base", "baracuda", 400),
]


def write(path, times):
    path.write_text(json.dumps([{"workload": name, "impl": impl, "us": us} for name, impl, us in times]))
    return str(path)


def draw(folder, page, times=TIMES, *options):
    (folder / "performance.md").write_text(page)
    chart.main([write(folder / "results.json", times), "--docs", str(folder), *options])
    return (folder / "performance.md").read_text(), (folder / "speed.svg").read_text()


def marked(group, inside=""):
    return f"<!-- results: {group} -->\n{inside}<!-- end -->\n"


def test_the_tables_show_the_measured_rows_and_every_loss(tmp_path):
    page, svg = draw(tmp_path, "above\n" + marked("standard", "stale\n") + marked("losses") + marked("sweep"))
    assert [line for line in page.splitlines() if "--" not in line] == [
        "above",
        "| workload | us | baseline | its us | ratio | also, us |",
        "| `decode-64x4k` | 730 | fa3 | 365 | **0.50** |  |",
        "| `prefill-4x4k` | 400 | fa3 | 1,000 | 2.50 | torch cudnn: 100 |",
        "| `host-run` | 12.0 |  |  |  |  |",
        "| workload | us | faster | its us | ratio |",
        "| `prefill-4x4k` | 400 | torch cudnn | 100 | **0.25** |",
        "| `decode-64x4k` | 730 | fa3 | 365 | **0.50** |",
        "| workload | us |",
        "| `sweep-decode-base` | 400 |",
    ]
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert "2.50x" in svg and "0.50x" in svg and "in one batch" not in svg
    assert draw(tmp_path, page) == (page, svg)


def test_a_merged_run_replaces_its_rows_and_marks_the_peers_that_it_left_out(tmp_path):
    run = write(tmp_path / "run.json", [("decode-64x4k", "baracuda", 200), ("decode-64x4k", "fa3", 500)])
    page, _ = draw(tmp_path, marked("standard"), TIMES, "--merge", run)
    assert "| `decode-64x4k` | 200 | flashinfer xqa (recorded) | 400 | 2.00 |" in page
    saved = json.loads((tmp_path / "results.json").read_text())
    assert len(saved) == len(TIMES)
    assert [record["impl"] for record in saved if record.get("recorded")] == ["flashinfer xqa"]


@pytest.mark.parametrize(("page", "times"), [("no markers", TIMES), (marked("standard"), [])])
def test_bad_input_changes_nothing(tmp_path, page, times):
    with pytest.raises(SystemExit):
        draw(tmp_path, page, times)
    assert (tmp_path / "performance.md").read_text() == page and not (tmp_path / "speed.svg").exists()
