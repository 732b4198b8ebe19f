"""Sweeps, and the sizes of targets."""

import csv
import json
import sys

import pytest
import torch

import fxfuse
from fxfuse.tools import cli
from fxfuse.tools.compare import baseline, formats, sweep_formats
from fxfuse.tools.compare.result import Point
from fxfuse.tools.compare.sweep_formats import SweepReport
from tests.tools.backends import altered
from tests.tools.sample import sample

QUICK = {"budget": 0, "warm": False, "progress": False}


def make(batch, width=4):
    if batch > 100:
        raise MemoryError("too large")
    return lambda x: x.sin() + 1, (torch.ones(batch, width),)


def made_up(text="text", seconds=1e-3):
    return SweepReport(
        text, [*(Point(n, sample(text, seconds / n), None) for n in (1, 8)), Point(64, None, text)]
    )


def test_each_value_gets_its_comparison_and_one_that_fails_spares_the_rest():
    arms = {"odd": altered(lambda x: x + (len(x) == 3))}
    result = fxfuse.sweep(make, "batch", [2, 1000, 3], fixed={"width": 5}, backends=arms, **QUICK)
    assert list(result) == [2, 3] and result[3].setup.inputs == ["args[0]: float32[3, 5]"]
    assert result[2]["odd"].correct and result[3]["odd"].wrong
    assert "batch=3: odd is wrong" in str(result) and "batch=1000 could not be run" in str(result)


@pytest.mark.parametrize(
    ("parameter", "values", "said"),
    [("rows", [1], "It takes batch, width"), ("batch", [], "needs values"), ("batch", [1, 1], "only once"),
     ("batch", [101, 102], "too large")],
)  # fmt: skip
def test_a_sweep_that_cannot_be_run_says_why(parameter, values, said):
    with pytest.raises(ValueError, match=said):
        fxfuse.sweep(make, parameter, values, **QUICK)


def test_every_format_shows_speedup_against_size(tmp_path):
    result = made_up("<b>")
    for suffix in sweep_formats.WRITERS:
        result.save(tmp_path / f"report{suffix}")
    page = (tmp_path / "report.html").read_text()
    for text in (str(result), page, result._repr_html_(), (tmp_path / "report.md").read_text()):
        assert all(
            each in text for each in ("2.00x", "16.00x", "WRONG", "FAILED", "GPU time", "=64 could not")
        )
    assert page.count("<img") == 2 and "<b>" not in page
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert [(row["value"], row["speedup"]) for row in rows if row["label"] == "<b>"] == [
        ("1", "2.0"),
        ("8", "16.0"),
    ]
    assert str(sweep_formats.load(tmp_path / "report.json")) == str(result)
    with pytest.raises(ValueError, match="it is a sweep's"):
        formats.load(tmp_path / "report.json")


def test_a_baseline_is_compared_value_by_value():
    assert not baseline.sweep_regressions(made_up(), made_up())
    assert baseline.sweep_regressions(made_up(), made_up(seconds=2e-3))[0].startswith("at text=1, text takes")


def test_the_command_passes_values_to_a_users_function(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    report = tmp_path / "report.json"
    argv = ["compare", f"{__name__}:make", "--backends", "eager", "--budget", "0", "-o", str(report)]
    assert cli.main([*argv, "--sweep", "batch=1,2", "--arg", "width=3"]) == 0
    inputs = [point["comparison"]["setup"]["inputs"] for point in json.loads(report.read_text())["points"]]
    assert inputs == [["args[0]: float32[1, 3]"], ["args[0]: float32[2, 3]"]]
    for flags, said in [
        (["--sweep", "batch=1,"], "KEY=V1,V2"),
        (["--sweep", "batch=1", "--arg", "batch=2"], "both"),
        (["--sweep", "batch=1,101"], "batch=101 could not be run"),
        (["--arg", "rows=1"], "It takes batch, width"),
    ]:
        assert cli.main([*argv, *flags]) == 2 and said in capsys.readouterr().err


def test_the_method_is_stated_once_for_all_values():
    swept = made_up()
    del swept[8]["eager"].samples[-1], swept[8]["text"].samples[-1]
    assert str(swept).count("Intervals") == 1 and "from 12 to 13 interleaved rounds" in str(swept)
