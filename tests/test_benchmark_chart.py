import json
from xml.etree import ElementTree

import pytest

chart = pytest.importorskip("benchmarks.chart", exc_type=ModuleNotFoundError)

TIMES = [
    ("decode-8x1k", "baracuda", 10),
    ("decode-8x1k", "flashinfer fa2", 30),
    ("decode-8x1k", "flashinfer xqa", 25),
    ("decode-64x4k", "baracuda", 730),
    ("prefill-4x4k", "flashinfer fa3", 1000),
    ("prefill-32x512", "baracuda", 77),
    ("prefill-32x512", "torch cudnn", 187),
    ("host-run", "baracuda", 12),
    ("sweep-decode-base", "baracuda", 400),
]


def draw(folder, page, times=TIMES):
    results = folder / "results.json"
    results.write_text(json.dumps([{"workload": name, "impl": impl, "us": us} for name, impl, us in times]))
    (folder / "performance.md").write_text(page)
    chart.main([str(results), "--docs", str(folder)])
    return (folder / "performance.md").read_text(), (folder / "speed.svg").read_text()


def marked(group, inside=""):
    return f"<!-- results: {group} -->\n{inside}<!-- end -->\n"


def test_the_tables_show_the_measured_rows_and_the_chart_the_standard_ones(tmp_path):
    page, svg = draw(tmp_path, "above\n" + marked("standard", "stale\n") + "between\n" + marked("sweep"))
    assert [line for line in page.splitlines() if "--" not in line] == [
        "above",
        "| workload | us | baseline | its us | ratio | cuDNN, us |",
        "| `decode-64x4k` | 730.0 | flashinfer (recorded) | 365.0 | 0.50 |  |",
        "| `decode-8x1k` | 10.0 | flashinfer xqa | 25.0 | 2.50 |  |",
        "| `prefill-32x512` | 77.0 | flashinfer (recorded) | 308.0 | 4.00 | 187.0 |",
        "| `host-run` | 12.0 |  |  |  |  |",
        "between",
        "| workload | us |",
        "| `sweep-decode-base` | 400.0 |",
    ]
    assert page.startswith("above\n") and ElementTree.fromstring(svg).tag.endswith("svg")
    assert "2.50x" in svg and "0.50x" in svg and "prefill-4x4k" not in svg
    assert draw(tmp_path, page) == (page, svg)


@pytest.mark.parametrize(("page", "times"), [("no markers", TIMES), (marked("standard"), [])])
def test_bad_input_changes_nothing(tmp_path, page, times):
    with pytest.raises(SystemExit):
        draw(tmp_path, page, times)
    assert (tmp_path / "performance.md").read_text() == page and not (tmp_path / "speed.svg").exists()
