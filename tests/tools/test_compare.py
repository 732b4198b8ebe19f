import collections
import itertools
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from fxfuse.tools.compare import caches, meters, timing
from tests.tools.backends import PLAIN, altered, compare, randn, slowed


def chain(x):
    return (x.sin() * 2).relu()


def failing(gm, inputs):
    raise ValueError("no such kernel")


def test_right_wrong_and_failing_arms_are_told_apart():
    arms = {
        "fails": {"backend": failing},
        "wrong": altered(lambda x: x + 0.01),
        "unknown": {"backend": "nope"},
    }
    result = compare(chain, (randn(64, 64),), arms | {"right": PLAIN})
    assert list(result) == ["eager", "fails", "wrong", "unknown", "right"]
    assert [arm.correct for arm in result.arms] == [True, False, False, False, True]
    assert [arm.speedup is None for arm in result.arms] == [False, True, True, True, False]
    assert result["fails"].error == "ValueError: no such kernel" and result["fails"].seconds is None
    assert result["wrong"].error.startswith("output has an error") and "nope" in result["unknown"].error
    right = result["right"]
    assert right.error is None and right.speedup == pytest.approx(result["eager"].seconds / right.seconds)
    assert right.interval[0] <= right.seconds <= right.interval[1]
    assert right.peak_bytes == result["eager"].peak_bytes == pytest.approx(2 * 64 * 64 * 4, abs=64)
    assert all(
        word in str(result) for word in ("WRONG", "FAILED", "no such kernel", "CPU", "float32[64, 64]")
    )
    with pytest.raises(KeyError, match="'right'"):
        result["left"]


def test_a_planted_slowdown_is_found_and_identical_arms_are_no_different(monkeypatch):
    """On a clock that the program itself moves, with noise and a machine that gets ever slower."""
    clock = types.SimpleNamespace(now=0.0, load=1.0, perf_counter=lambda: clock.now)
    noise = iter(torch.rand(10_000, generator=torch.Generator().manual_seed(0)).tolist())

    def costing(seconds):
        def spend(x):
            clock.load += 0.01
            clock.now += seconds * clock.load * (1 + next(noise) / 5)
            return x

        return altered(spend)

    monkeypatch.setattr(meters, "time", clock)
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 60)
    monkeypatch.setattr(meters.Cpu, "wait", lambda self: setattr(clock, "now", clock.now + 1e-9))
    result = compare(chain, (randn(8),), {"a": costing(1), "b": costing(1), "slow": costing(1.2)})
    assert result.speedup("b", over="a").verdict == "no difference" and "no difference (" in str(result)
    slow = result.speedup("slow", over="a")
    assert slow.verdict == "slower" and slow.low < 1 / 1.2 < slow.high


@pytest.mark.sweep
def test_the_same_on_the_real_clock():
    result = compare(chain, (randn(256, 256),), {"a": PLAIN, "b": PLAIN, "slow": slowed(1e-3)}, budget=0.5)
    assert result.speedup("b", over="a").verdict == "no difference"
    assert result.speedup("slow", over="a").verdict == "slower"


def test_arms_take_turns_in_changing_order_after_a_flush(monkeypatch):
    calls = []
    noting = lambda name: altered(lambda x: (calls.append(name), x)[1])
    monkeypatch.setattr(meters.Cpu, "flush", lambda self: calls.append("flush"))
    compare(chain, (randn(8),), {"a": noting("a"), "b": noting("b")})
    timed = calls[calls.index("flush") : -2]
    assert all(before == "flush" for before, name in itertools.pairwise(timed) if name != "flush")
    names = [name for name in timed if name != "flush"]
    assert set(zip(names[::2], names[1::2])) == {("a", "b"), ("b", "a")}


def test_more_arms_than_the_recompile_limit_all_run_compiled():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    with torch._dynamo.config.patch(recompile_limit=1):
        result = compare(broken, (randn(8),), {str(n): altered(lambda x: x * 3) for n in range(3)})
    assert [arm.wrong for arm in result.arms] == [False, True, True, True]


def test_a_program_with_no_graph_is_not_passed_off_as_compiled():
    result = compare(lambda x: x, (randn(8),), {"a": PLAIN})
    assert not result["a"].correct and "no graph" in result["a"].error


@pytest.mark.parametrize("change", [torch.neg, lambda x: 1 / 0])
def test_an_arm_that_goes_bad_after_some_calls_is_caught(change):
    count = itertools.count()
    result = compare(chain, (randn(8),), {"late": altered(change, lambda: next(count) > 8), "fine": PLAIN})
    assert not result["late"].correct and result["late"].speedup is None and result["fine"].speedup
    assert result["late"].error.startswith(("after many calls", "ZeroDivisionError"))


def test_cold_means_an_empty_private_folder_and_warm_the_same_one(monkeypatch, tmp_path):
    (tmp_path / "mine").write_text("kept")
    for name in caches.VARIABLES:
        monkeypatch.setenv(name, str(tmp_path))
    seen = collections.defaultdict(list)

    def caching(gm, inputs):
        for name in caches.VARIABLES if inputs[0].shape == (8,) else ():
            entry = Path(os.environ[name], "entry")
            seen[name].append((entry, entry.exists()))
            entry.parent.mkdir(exist_ok=True)
            entry.touch()
        return gm

    result = compare(chain, (randn(8),), [caching, caching], warm=True)
    assert list(result) == ["eager", "caching", "caching #2"]
    assert result["caching"].cold_seconds and result["caching"].warm_seconds
    for name in caches.VARIABLES:
        assert [existed for _, existed in seen[name]] == [False, True, False, True]
        assert os.environ[name] == str(tmp_path) and not any(entry.exists() for entry, _ in seen[name])
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_training_leaves_the_model_its_inputs_and_the_random_stream_alone(monkeypatch):
    elsewhere = types.ModuleType("elsewhere")
    elsewhere.calls = torch.zeros(())
    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    model[0].weight.grad = torch.ones(8, 8)

    def step(x, *, scale):
        elsewhere.calls.add_(1)
        return model(x.mul_(scale))

    x = randn(16, 8, requires_grad=True).exp()
    watched = lambda: [
        x,
        elsewhere.calls,
        model[0].weight.grad,
        *model.state_dict().values(),
        torch.get_rng_state(),
    ]
    before = [tensor.clone() for tensor in watched()]
    result = compare(step, (x,), ["aot_eager"], kwargs={"scale": 2}, backward=True)
    assert result["aot_eager"].correct and not result["aot_eager"].notes
    assert all(map(torch.equal, before, watched())) and model[0].bias.grad is None and model.training


def test_every_call_starts_from_the_same_state():
    def append(x, cache):
        cache.append(x)
        return torch.cat(cache).sum()

    cache = [randn(4)]
    result = compare(append, (randn(4), cache), {"a": PLAIN})
    assert result["a"].correct and not result["a"].notes and len(cache) == 1


def test_what_a_first_call_builds_is_kept_while_timing_and_removed_afterwards():
    class Lazy(nn.Module):
        table, built = None, collections.deque()

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
                self.built.append(1)
            return x + self.table

    model = Lazy()
    assert compare(model, (randn(4),), {"a": PLAIN})["a"].correct
    assert len(Lazy.built) == 1 and model.table is None


def test_an_arm_that_recompiles_on_every_call_has_no_speedup(monkeypatch):
    elsewhere = types.ModuleType("elsewhere")
    elsewhere.name = ""
    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere)

    def fn(x):
        elsewhere.name += "."
        return x + 1

    arm = compare(fn, (randn(4),), {"a": PLAIN})["a"]
    assert "recompiles" in arm.error and arm.speedup is None


def test_eager_is_eager_even_for_a_compiled_model():
    negated = torch.compile(chain, **altered(torch.neg))
    assert compare(lambda x: negated(x) + 1, (randn(8),), {"a": PLAIN})["a"].correct


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda x: compare(3, (x,), []), "function or an nn.Module"),
        (lambda x: compare(chain, {"x": x}, []), "tuple of arguments"),
        (lambda x: compare(chain, (x.to("meta"),), []), "fxfuse.explain"),
        (lambda x: compare(chain, (x,), [], backward=True), "requires a gradient"),
        (lambda x: compare(chain, (x,), [], budget=-1), "budget"),
        (lambda x: compare(chain, (x,), {"eager": {"backend": "aot_eager"}}), "reference"),
        (lambda x: compare(chain, (x,), {"a": 3}), "torch.compile keywords"),
        (lambda x: compare(chain, (x, x), []), "positional argument"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, said):
    with pytest.raises((TypeError, ValueError), match=said):
        call(randn(4))
