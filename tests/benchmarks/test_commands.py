import json
from dataclasses import replace

import pytest
import torch

from benchmarks import chart, machine_code, plan, sass, timed
from benchmarks.__main__ import DEFAULT, main
from benchmarks.cases import CASES, SETS, select
from benchmarks.host_bound import JOBS
from benchmarks.models import TINY_MODELS
from benchmarks.targets import TARGETS, is_library_call
from benchmarks.workloads import TINY, WORKLOADS
from fxfuse.tools.compare import formats
from tests.tools.sample import sample


def test_cases_are_chosen_by_name_pattern_or_set():
    assert select(["rope", "layernorm*@odd", "rope"]) == ["rope", "layernorm@odd", "layernorm_train@odd"]
    assert select(["nchw"]) == SETS["nchw"] and set(TARGETS) <= set(WORKLOADS) == set(TINY)
    assert set(SETS["ceiling"] + SETS["headroom"]) <= set(DEFAULT) <= set(CASES)
    with pytest.raises(ValueError, match="did you mean 'layernorm'"):
        select(["layernrom"])


def test_the_floor_reads_each_input_and_writes_each_result_once():
    matrix, vector = 16384 * 4096 * 2, 4096 * 2
    assert WORKLOADS["bias_gelu"].floor() == 2 * matrix + vector
    assert WORKLOADS["bias_gelu_train"].floor() == 5 * matrix + 3 * vector


def test_only_library_calls_may_stay_eager():
    fine = [
        "aten.mm.default",
        "addmm",
        "aten.addmm_.default",
        "aten.convolution_backward.default",
    ]
    assert all(map(is_library_call, fine))
    assert not any(map(is_library_call, ["aten.sum.default", "aten.lgamma.default", "aten.cummax.default"]))


def test_plan_fails_when_launches_or_bytes_get_worse(tmp_path, capsys):
    path = tmp_path / "baseline.json"
    argv = ["plan", "swiglu", "--quick", "--baseline", str(path)]
    assert main([*argv, "--update", "--markdown"]) == 0 and "| 1, 1.01" in capsys.readouterr().out
    counts = json.loads(path.read_text())["swiglu"]
    assert counts == {"launches": 1, "bytes": WORKLOADS["swiglu"].floor()}
    for key in counts:
        path.write_text(json.dumps({"swiglu": counts | {key: counts[key] - 1}}))
        assert main(argv) == 1 and f"{key}, up from" in capsys.readouterr().err
    path.write_text(json.dumps({"swiglu": counts | {"launches": 2}}))
    assert main(argv) == 0


def test_machine_code_counts_the_bytes_that_a_kernel_moves():
    pytest.importorskip("triton")
    for name, passes in ("swiglu", 1), ("softmax_128k", 1.5):  # the second loops twice over its rows
        (launched,) = machine_code.ours(name)
        assert launched.total("nbytes") == pytest.approx(passes * CASES[name].floor())
        assert (
            launched.total("nbytes") == 16 * launched.total("accesses") < 4 * launched.total("instructions")
        )
    unrolled, _ = machine_code.ours("column_sum")  # five times, after a few trips that are peeled off
    assert unrolled.total("nbytes") == pytest.approx(CASES["column_sum"].floor(), rel=0.1)
    assert (sass.occupancy(32, 4, 0), sass.occupancy(64, 4, 0), sass.occupancy(16, 1, 0)) == (1, 0.5, 0.5)


def test_a_row_is_held_to_its_target_or_else_to_inductor():
    ours = {"launches": 1, "bytes": 101, "eager_calls": []}
    verdict = lambda name, **changes: plan.Row(name, 100, ours | changes, ours).verdict()
    assert (verdict("swiglu"), verdict("swiglu@odd")) == ("met", "no worse")
    assert verdict("swiglu", launches=2, bytes=103) == "MISSED: launches, bytes"
    assert verdict("swiglu", eager_calls=["aten.silu.default"]) == "MISSED: eager aten.silu.default"
    assert verdict("swiglu@odd", bytes=110) == "WORSE: bytes"


def test_the_timed_table_has_the_worst_loss_first_and_geometric_means():
    def comparison(seconds):
        made = sample("fxfuse", seconds)
        made.arms.append(sample("inductor", 1e-3)["inductor"])
        return made

    broken = comparison(1e-6)
    broken["fxfuse"].error = "wrong"
    found = {"swiglu": comparison(0.125e-3), "rope": comparison(2e-3), "bias_gelu": broken}
    cases, means = timed.tables(found)
    column = lambda table, header: [row[table.headers.index(header)] for row in table.rows]
    assert column(cases, "case") == ["bias_gelu", "rope", "swiglu"]
    assert column(cases, "wall") == ["-", "0.50", "8.00"] and column(cases, "fxfuse")[0] == "FAILED"
    assert column(cases, "copy")[1] == f"{WORKLOADS['rope'].floor() / 1e-3 / 3e12:.0%}"
    assert column(means, "wall") == ["2.00 (2 of 3)"]


def test_the_chart_shows_the_means_of_saved_reports_and_hides_no_failure(tmp_path, capsys):
    def save(name, seconds, threads, error=None):
        made = sample("fxfuse", seconds)
        made.arms.append(replace(sample("inductor", 1e-3)["inductor"], cold_seconds=14.0, error=error))
        made = replace(made, setup=replace(made.setup, hardware=f"Zen, {threads} threads"))
        made.save(tmp_path / f"{name}.cpu{threads}.default.json")

    save("rope@cache32", 0.125e-3, 1)
    save("rope@cache16", 2e-3, 2)
    save("generate@host", 1e-3, 2, error="it crashed")
    argv = [str(tmp_path), str(tmp_path / "speed.svg")]
    chart.main([*argv, "cache32", "cache16"])
    drawn = (tmp_path / "speed.svg").read_text()
    assert all(text in drawn for text in [" 2.00x<", " 7.00x<", "1 to 8 MB", "Zen, 1 and 2 threads"])
    with pytest.raises(SystemExit):
        chart.main(argv)
    assert "generate@host" in capsys.readouterr().err


@pytest.mark.sweep
@pytest.mark.parametrize("name", JOBS)
def test_each_host_bound_job_compiles_its_calls_and_not_its_loop(name):
    fn, args = JOBS[name].make("cpu")
    graphs = []
    with torch.no_grad():
        torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)(*args)
    assert len(graphs) == (2 if name == "generate" else 1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", TINY_MODELS)
def test_each_tiny_model_runs(name):
    model, args = TINY_MODELS[name].make("cpu")
    result = model(*args)
    assert result.isfinite().all() and result.requires_grad == TINY_MODELS[name].train


@pytest.mark.sweep
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_inductors_plan_counts_a_second_pass_over_a_row(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    for name, found in plan.from_inductor("inductor_plan", ["swiglu", "softmax_128k"], fresh=False).items():
        expected = {"swiglu": 1.0, "softmax_128k": 1.5}[name]
        assert (found["launches"], found["bytes"] / CASES[name].floor()) == (1, expected)


@pytest.mark.sweep
def test_timing_runs_end_to_end_and_prints_its_table_last(tmp_path, capsys):
    assert main(["swiglu@small", "--device", "cpu", "-o", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("small ")
    assert formats.load(tmp_path / "swiglu@small.cpu.default.json")["inductor"].correct
