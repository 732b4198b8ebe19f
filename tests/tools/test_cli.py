import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxfuse.tools import cli, examples
from fxfuse.tools.compare import formats

PROGRAM = """
import os, sys, time, torch

def chain(x, scale=2):
    return (x.sin() * scale).relu()

def make():
    return chain, (torch.randn(8, 8, requires_grad=True),), {"scale": 3}

def module():
    return torch.nn.Linear(4, 4), torch.randn(2, 4)

def two_faced():
    return (lambda x: x + torch.compiler.is_compiling()), (torch.ones(8),)

def raises():
    raise KeyError("first\\nsecond")

def lone():
    return chain

def mismatched():
    return torch.nn.Linear(4, 4), (torch.randn(2, 5),)

def exits_when_made():
    sys.exit(0)

def exits_when_called():
    return (lambda x: sys.exit(0)), (torch.ones(8),)

def exits_when_compiled():
    return (lambda x: sys.exit() if torch.compiler.is_compiling() else x + 1), (torch.ones(8),)

def moves():
    os.chdir("package")
    assert os.path.exists("module.py")
    return make()

value = 3
"""
QUICK = ["--backends", "aot_eager", "--budget", "0"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has `my model.py` and `package.module`."""
    (tmp_path / "my model.py").write_text(PROGRAM, "utf-8-sig", newline="\r\n")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/module.py").write_text(PROGRAM)
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "exits.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        status = cli.main(argv)
        return status, *capsys.readouterr()

    yield run
    for name in ("package", "package.module"):
        sys.modules.pop(name, None)


def test_compare_writes_each_report_and_passes_its_own_baseline(run, tmp_path):
    outputs = [word for suffix in formats.WRITERS for word in ("-o", f"report{suffix}")]
    status, out, _ = run("compare", "my model.py:make", "--backward", *QUICK, *outputs)
    assert status == 0 and "chain, forward and backward" in out and "kwargs['scale']: 3" in out
    assert all("aot_eager" in (tmp_path / f"report{suffix}").read_text() for suffix in formats.WRITERS)
    data = json.loads((tmp_path / "report.json").read_text())
    for factor, expected in [(1e4, 0), (1e-4, 1)]:
        arms = [arm | {"samples": [factor * sample for sample in arm["samples"]]} for arm in data["arms"]]
        (tmp_path / "old.json").write_text(json.dumps(data | {"arms": arms}))
        status, _, err = run("compare", "my model.py:make", "--backward", *QUICK, "--baseline", "old.json")
        assert status == expected and ("regression: aot_eager takes" in err) == expected


def test_only_a_run_that_passes_replaces_its_baseline(run, tmp_path):
    def against(text, target="make", *flags):
        (tmp_path / "k.json").write_text(text)
        files = ["--baseline", "k.json", "-o", "link.json", "-o", "package/../k.json", "-o", "other.json"]
        (tmp_path / "other.json").unlink(missing_ok=True)
        status, _, err = run("compare", f"my model.py:{target}", *QUICK, *flags, *files)
        assert formats.load("other.json")["aot_eager"].samples
        kept = (tmp_path / "k.json").read_text() == text
        assert ("is the baseline" in err) == kept
        return status, kept

    assert run("compare", "my model.py:make", *QUICK, "-o", "k.json")[0] == 0
    (tmp_path / "link.json").symlink_to("k.json")
    data = json.loads((tmp_path / "k.json").read_text())
    taking = lambda seconds: json.dumps(
        data | {"arms": [a | {"samples": [seconds] * 12} for a in data["arms"]]}
    )
    assert against(taking(1e3), "make", "--backward") == (2, True)
    assert against(taking(1e-9)) == (1, True)
    assert against(taking(1e3)) == (0, False)


def test_one_report_that_cannot_be_written_costs_no_other(run, tmp_path):
    (tmp_path / "lost.md").symlink_to("absent/lost.md")
    status, out, err = run("compare", "my model.py:make", *QUICK, "-o", "lost.md", "-o", "kept.json")
    assert status == 2 and "aot_eager" in out and "can't write lost.md" in err
    assert formats.load(tmp_path / "kept.json")["aot_eager"].correct


def test_a_target_that_changes_directory_moves_nothing(run, tmp_path):
    assert run("compare", "my model.py:moves", *QUICK, "-o", "report.json")[0] == 0
    assert (tmp_path / "report.json").exists() and not list(tmp_path.glob("package/*.json"))
    assert run("explain", "my model.py:moves")[0] == 0 and Path.cwd() == tmp_path


def test_a_traceback_of_an_exit_is_an_error(run):
    with pytest.raises(ValueError, match=r"sys\.exit"):
        run("explain", "my model.py:exits_when_called", "--traceback")


def test_a_module_target_is_cast(run):
    status, out, _ = run("compare", "package.module:module", "--dtype", "bfloat16", "--device", "cpu", *QUICK)
    assert status == 0 and "args[0]: bfloat16[2, 4]; model: 20 elements of bfloat16" in out


def test_a_wrong_result_is_a_failure(run):
    status, out, err = run("compare", "my model.py:two_faced", *QUICK)
    assert status == 1 and "WRONG" in out and "aot_eager is not correct" in err


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["compare", "transfomer"], "unknown target 'transfomer'"),
        (["explain", "absent.py:make"], "no such file: absent.py"),
        (["compare", "absent.module:make"], "No module named 'absent'"),
        (["compare", "broken.py:make"], "SyntaxError"),
        (["compare", "my model.py"], "file.py:name"),
        (["compare", "my model.py:absent"], "has no 'absent'"),
        (["compare", "my model.py:value"], "returns (model, args), but it is 'int'"),
        (["compare", "my model.py:chain"], "missing 1 required"),
        (["compare", "my model.py:raises"], "raised KeyError"),
        *(
            ([command, target], said)
            for command in ("compare", "explain")
            for target, said in [
                ("exits.py:make", "importing exits.py raised SystemExit"),
                ("my model.py:exits_when_made", "raised SystemExit"),
                ("my model.py:exits_when_called", "called sys.exit(0)"),
            ]
        ),
        (["compare", "my model.py:exits_when_compiled", *QUICK], "called sys.exit(None)"),
        (["compare", "my model.py:lone"], "it returned (function)"),
        (["compare", "my model.py:mismatched"], "cannot be multiplied"),
        (["compare", "-o", "report.pdf"], ".html, .json"),
        (["compare", "-o", "absent/report.html"], "no such folder"),
        (["compare", "--baseline", "absent.json"], "absent.json"),
        (["compare", "--baseline", "broken.py"], "not a JSON report"),
        (["compare", "--backends", "inducter"], "unknown backend 'inducter'"),
        (["compare", "--backends", "fxfuse:numeric=fast"], "did you mean 'numerics'"),
        (["compare", "--device", "gpu"], "unknown device 'gpu'"),
        (["compare", "--device", "cuda:99"], "there is no cuda:99"),
        (["explain", "--option", "fuse"], "KEY=VALUE"),
    ],
)
def test_bad_input_gets_one_line(run, argv, said):
    status, out, err = run(*argv)
    assert (status, out) == (2, "") and said in err and err.count("\n") == 1


def test_explain_prints_the_plan_and_on_request_the_source_and_program(run):
    status, brief, _ = run("explain", "my model.py:make")
    assert status == 0 and "x.sin() * scale" in brief and "@triton.jit" not in brief
    pytest.importorskip("triton")
    source = run("explain", "my model.py:make", "--source", "--backward")[1]
    assert source.count("tl.program_id") >= 2
    assert len(run("explain", "my model.py:make", "--program")[1]) > len(brief)
    assert "@triton.jit" not in run("explain", "my model.py:make", "--source", "--option", "fuse=False")[1]


@pytest.mark.parametrize(
    "name",
    [
        name if name == "bias_gelu" else pytest.param(name, marks=pytest.mark.sweep)
        for name in examples.EXAMPLES
    ],
)
def test_a_built_in_example_checks_the_generated_kernels_without_a_gpu(run, tmp_path, name):
    pytest.importorskip("triton")
    argv = ["--backward", "--device", "cpu", "--budget", "0", "--backends", "fxfuse", "-o", "report.json"]
    status, out, _ = run("compare", name, "--interpret", *argv)
    assert formats.load(tmp_path / "report.json")["fxfuse"].plan.device == "cpu"
    arm = formats.load(tmp_path / "report.json")["fxfuse"]
    assert status == 0 and arm.interpreted.launches >= 2 and arm.interpreted.agreement.correct
    assert any("examples.py" in line for step in arm.plan.steps if step.source for line in step.lines)
    assert "counted, not measured" in out and "Triton's interpreter" in out


def test_the_help_names_every_example():
    assert all(name in cli.TARGET for name in examples.EXAMPLES)


@pytest.mark.sweep
def test_the_bare_command_compares_three_correct_arms():
    done = subprocess.run(
        [sys.executable, "-m", "fxfuse", "compare"], capture_output=True, text=True, check=True
    )
    assert done.stdout.count(" correct ") == 3 and "compiling" in done.stderr
    assert ("GPU time" if torch.cuda.is_available() else "this CPU") in done.stdout


def test_ops_lists_every_kind_of_op_that_fuses(capsys):
    assert cli.main(["ops"]) == 0
    sections = dict(part.split("\n", 1) for part in capsys.readouterr().out.split("\n\n"))
    assert " erf," in sections["Elementwise, giving floating point"] and "cumsum" in sections["Scans"]
    assert "native_layer_norm" in sections["Expanded into the ops above"]
