import io
import json

import pytest
import torch
from rich.console import Console

from sparsetile.bench import files, text
from sparsetile.bench.chart import chart
from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.limits import Limits
from sparsetile.bench.results import Report
from tests.bench.rows import failed_row, row

PEERS = ("FA4", "cuDNN sparse", "Flex")


@pytest.fixture
def report():
    """Made-up times, in as many columns as a report can have."""
    report = Report("Test", {"device": "A GPU"}, Limits(torch.device("cpu"), 10.0, {"float16": 4.0}))
    report.absent["FA2"] = "is not installed"
    for length in (65536, 131072):
        for sparsity in (0.75, 0.0, 0.5):
            parameters = {"length": length, "batch": length // 64, "block": length // 1024, "target_sparsity": sparsity}
            ms = 1234.0 * (1 - sparsity)
            peers, variants = (dict.fromkeys(names, 2 * ms) for names in (PEERS, ("deterministic", "drop-in")))
            report.rows.append(row(parameters, ms, 100.0, peers, variants, 1234.0, {"sparsity": sparsity}))
    report.rows[0]["Other left out"] = "=1+1\x1b"
    report.rows.append(failed_row({**parameters, "length": 262144}, "out of memory", "[red]#N/A[/oops]"))
    return report


def test_a_written_report_is_read_back_whole(report):
    document = json.loads(json.dumps(report.document()))
    again = Report.from_document(document)
    assert again.document() == document and again.peers() == list(PEERS)
    assert again.varying_parameters() == ["length", "batch", "block", "target_sparsity"]


@pytest.mark.parametrize("width", [80, 120, 200])
def test_the_table_fits_and_loses_nothing(report, width):
    printed = io.StringIO()
    text.show(report, Console(file=printed, width=width))
    shown = printed.getvalue()
    assert max(map(len, shown.splitlines())) <= min(width, 120)
    assert "\N{HORIZONTAL ELLIPSIS}" not in shown
    for part in ("131072", "75.0%", "portable", "4.00x", "2468", "drop-in", "FA2 is not installed", "[/oops]"):
        assert part in shown
    assert "fastest peer / ours: geometric mean 2.000, minimum 2.000" in shown


def test_a_parameter_is_shown_as_it_was_given(report):
    report.rows[:] = [row({"skew": skew}, 1.0, 100.0) for skew in (0.0, 1.0, 0.00001)]
    (column,) = text.case_columns(report)
    assert [column.text(record) for record in report.rows] == ["0.0", "1.0", "1e-05"]


def test_the_chart_has_points_for_each_length(report):
    lines = {line.get_label(): line for line in chart(report).axes[0].lines if "tokens" in line.get_label()}
    assert list(lines) == ["131,072 tokens, block 128", "65,536 tokens, block 64"]
    for line in lines.values():
        assert line.get_xydata().tolist() == [[0, 1], [0.5, 2], [0.75, 4]]


def test_the_legend_hides_no_point_when_dense_wins(report):
    for found in report.measured():
        found["speedup"] = (1 - found["sparsity"]) ** 4
    axes = chart(report).axes[0]
    legend = axes.get_legend().get_window_extent()
    assert not any(legend.count_contains(axes.transData.transform(line.get_xydata())) for line in axes.lines[:2])


def test_few_points_are_not_joined_and_many_come_with_the_lead_over_peers(report):
    assert chart(report).axes[0].lines[0].get_linestyle() == "None"
    report.rows[:] = report.rows[:3] * 4
    speedups, leads = chart(report).axes
    assert speedups.lines[0].get_linestyle() == "-" and set(leads.lines[0].get_ydata()) == {2}


@pytest.mark.parametrize("dense", [True, False])
def test_every_case_has_our_bar_and_its_peers_marks(report, dense):
    report.rows[:] = [{key: value for key, value in r.items() if dense or key != "speedup"} for r in report.rows]
    report.rows[1]["FA4 over ours"] = 0.5
    figure = chart(report)
    ours = [bar.get_width() for bar in figure.axes[-1].containers[0]]
    marks = {line.get_label(): line for line in figure.axes[-1].lines if line.get_label() in PEERS}
    assert ours == pytest.approx([100 / 1234 / density for density in (0.25, 1, 0.5)] * 2)
    assert list(marks["Flex"].get_xdata()) == pytest.approx([share / 2 for share in ours])
    assert marks["FA4"].get_xdata()[1] == pytest.approx(2 * ours[1])
    assert len({line.get_marker() for line in marks.values()}) == len(PEERS)
    assert "Not shown: 1 case" in figure.texts[1].get_text()


def test_no_mark_means_both_a_length_and_a_peer(report):
    for found in report.measured():
        found |= {f"peer {n} {key}": 2.0 for n in range(4) for key in ("ms", "over ours")}
    lengths, peers = ({line.get_marker() for line in axes.lines} - {"None"} for axes in chart(report).axes)
    assert len(peers) == 7 and not lengths & peers


def test_a_sparse_gemm_shows_its_gain_over_dense_beside_that_over_the_best_peer(report):
    report.rows[:] = [row({"rows": 8}, 1.0, 0.5, {"dense cuBLAS": 1.47, "cuSPARSELt searched": 1.08})]
    written = [label.get_text() for label in chart(report).axes[0].texts]
    assert written[-4:] == ["dense\ncuBLAS\n/ ours", "1.47", "best\npeer\n/ ours", "1.08"]


def test_no_label_meets_another_or_leaves_the_chart(report):
    for index, found in enumerate(report.rows):
        report.rows[index] = {
            "dtype": "float8_e4m3fn" * (1 + index % 2),
            "layout": "column-major" * (index % 2),
        } | found
    figure = chart(report)
    figure.draw_without_rendering()
    bars = figure.axes[-1]
    labels = [*figure.texts, *bars.texts, bars.xaxis.label, bars.get_legend()]
    boxes = [label.get_window_extent() for label in labels if label.get_window_extent().width > 1]
    assert all(box.count_overlaps(boxes) == 1 and not box.overlaps(bars.bbox) for box in boxes)
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_text_in_a_spreadsheet_stays_text(report, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    Output("xlsx", tmp_path / "a.xlsx").write(report)
    headings, first, *_ = openpyxl.load_workbook(tmp_path / "a.xlsx")["results"].iter_rows()
    cells = {heading.value: (cell.value, cell.data_type) for heading, cell in zip(headings, first, strict=True)}
    assert cells["Other left out"] == ("=1+1", "s")
    assert cells["speedup"] == (4, "n")


def test_a_file_is_replaced_only_on_request(report, tmp_path):
    path = tmp_path / "a.json"
    path.write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        check_outputs([Output("json", path)])
    Output("json", path, overwrite=True).write(report)
    assert len(json.loads(path.read_text())["rows"]) == 7 and list(tmp_path.iterdir()) == [path]


def test_a_file_that_appears_during_the_run_costs_neither_side(report, tmp_path):
    path = tmp_path / "a.json"
    path.write_text("mine")
    with pytest.raises(FileExistsError) as raised:
        Output("json", path).write(report)
    (kept,) = set(tmp_path.iterdir()) - {path}
    assert path.read_text() == "mine" and kept.name in str(raised.value) and json.loads(kept.read_text())["rows"]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([("json", "nowhere/a.json")], "does not exist"),
        ([("json", ".")], "not a regular file"),
        ([("plot", "a.txt")], "must end in"),
        ([("json", "a"), ("html", "a")], "the same file"),
    ],
)
def test_unusable_outputs_are_refused(tmp_path, outputs, message):
    with pytest.raises(ValueError, match=message):
        check_outputs([Output(kind, tmp_path / name, overwrite=True) for kind, name in outputs])


@pytest.mark.parametrize(("kind", "package"), [("plot", "matplotlib"), ("xlsx", "openpyxl")])
def test_a_missing_extra_is_named(monkeypatch, tmp_path, kind, package):
    monkeypatch.setattr(files, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=f"pip install {package}"):
        check_outputs([Output(kind, tmp_path / "a.png")])
