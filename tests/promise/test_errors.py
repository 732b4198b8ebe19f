"""A call that eager rejects raises eager's error, and one that it accepts runs."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.backends.triton import interpreter as interpreter_module
from fxfuse.lower import size_checks, trial
from fxfuse.lower.miniature import Signature
from fxfuse.runtime import graph_cache
from tests.support.agree import STRICT, assert_agrees, watching

aten = torch.ops.aten
READ_FROM_CACHE = graph_cache.GraphCacheEntry.read  # which the other tests turn off
LONG = 300  # so that a miniature differs from the call


def ones(*sizes, dtype=torch.float32):
    return torch.ones(sizes, dtype=dtype)


def zeros(*sizes):
    return torch.zeros(sizes, dtype=torch.int64)


def moved(args, device):
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in args]


def compiled(fn, options=None, **keywords):
    return torch.compile(fn, backend="fxfuse", options=STRICT | (options or {}), fullgraph=True, **keywords)


def assert_raises_alike(fn, run, args):
    with pytest.raises((RuntimeError, IndexError)) as want:
        fn(*args)
    with pytest.raises(want.type) as got:
        run(*args)
    assert got.type is want.type
    assert str(got.value).splitlines()[0] == str(want.value).splitlines()[0]


REJECTED = {
    "softmax of integers": (lambda x: x.softmax(0), zeros(LONG)),
    "negative beta": (lambda a, b: F.smooth_l1_loss(a, b, beta=-0.5), ones(LONG), ones(LONG)),
    "a scattered value overflows": (lambda x, i: x.scatter(0, i, 300) * 2, zeros(LONG).char(), zeros(1)),
    "padding overflows": (lambda x: F.pad(x, (1, -2), value=1e9) * 2, ones(LONG).half()),
    "group norm of two dtypes": (
        lambda x, w: F.group_norm(x, 3, w) + 1,
        ones(2, 6, LONG, 20).half(),
        ones(6).double(),
    ),
    "glu of integers": (lambda x: F.glu(x) + 1, zeros(LONG, LONG)),
    "argmax of bools": (lambda x: x.argmax() + 1, zeros(LONG).bool()),
    "too few values": (lambda x, i, v: x.index_put((i,), v) * 2, ones(LONG), zeros(20), ones(19)),
    "values of another dtype": (lambda x, i, v: x.index_put((i,), v) * 2, ones(LONG), zeros(9), zeros(9)),
    "a source too short for its slice": (
        lambda x, v: x.slice_scatter(v, 0, 5, 200, 2) * 2,
        ones(LONG, LONG),
        ones(97, LONG),
    ),
    "one tensor of a list": (lambda a, b: torch._foreach_clamp_min([a, b], 300), ones(3), zeros(3).char()),
}


@pytest.mark.parametrize("name", REJECTED)
def test_a_call_that_eager_rejects_raises_its_error(name, device):
    fn, *args = REJECTED[name]
    with watching() as built:
        assert_raises_alike(fn, compiled(fn), moved(args, device))
    assert any("eager rejects it" in reason for reason in built.eager_calls.values())


def stored(x, index, value):
    x[index] = value
    return x


REJECTED_WRITES = {
    "a fraction of integers": (lambda x: x.clone().mul_(0.5) + 1, zeros(9)),
    "a fraction of a list": (lambda x: torch._foreach_mul_([x], 0.5), zeros(9)),
    "a running sum of bools": (lambda x: x.clone().cumsum_(0), zeros(9).bool()),
    "a shifted sum": (lambda x: x[1:].add_(x[:-1]), ones(9)),
    "a shifted store": (lambda x: stored(y := x * 2, slice(1, None), y[:-1]), ones(9)),
    "its own transpose": (lambda x: x.mul_(x.t()), ones(3, 3)),
    "its own permutation": (lambda x, i: stored(x, i, x), ones(3), torch.tensor([2, 0, 1])),
    "out of another dtype": (lambda x, y: torch.softmax(x, 0, out=y), ones(9), ones(9).double()),
}


@pytest.mark.parametrize("name", REJECTED_WRITES)
def test_a_write_that_eager_rejects_raises_its_error(name, interpreter):
    fn, *args = REJECTED_WRITES[name]
    assert_raises_alike(fn, compiled(fn), args)


def test_writes_like_those_that_eager_accepts_fuse(device):
    def fn(x, count, i):
        x[0] = x[1]
        x[2] += 1
        x[:, :2] = x[:, 2:]
        x[i] = x[i] * 2
        count *= 3
        F.batch_norm(x, means := x.new_zeros(4), x.new_ones(4), training=True)
        x += F.relu(means, inplace=True)
        return x.mul_(x), torch.add(x, x, out=torch.empty_like(x))

    assert_agrees(fn, tuple(moved([torch.randn(4, 4), torch.arange(4), torch.tensor([3, 1])], device)))


def test_one_hot_fuses_and_checks_its_classes(interpreter):
    fn = lambda x: F.one_hot(x, 5) * 2.0
    assert_agrees(fn, (torch.randint(5, (7, 3)),), launches=1)
    for wrong in torch.tensor([5]), torch.tensor([-1]), torch.tensor([1]).int():
        with pytest.raises(RuntimeError, match=r"out of range|LongTensor"):
            compiled(fn)(wrong)


@pytest.mark.parametrize("interpret", [False, True])
def test_a_rule_leaves_alone_a_call_that_eager_rejects(interpret, device):
    @fxfuse.rule(lambda x: x.softmax(0), numerics="relaxed")
    def as_quotient(x):
        return (x.exp() / x.exp().sum(0)).to(x.dtype)

    fn = lambda x: x.softmax(0) * 2
    options = {"rules": [as_quotient], "numerics": "fast", "interpret": interpret}
    assert "as_quotient" in fxfuse.explain(fn, [ones(LONG)], options=options).rewrites
    assert_raises_alike(fn, compiled(fn, options), [zeros(LONG).to(device)])


def test_a_random_op_is_tried_without_drawing(device):
    fn = lambda x: x.uniform_(2, 1) + 1
    assert_raises_alike(fn, compiled(fn, {"numerics": "fast"}), [ones(LONG).to(device)])
    module = torch if device == "cpu" else torch.cuda
    x = ones(LONG).to(device)
    before = module.get_rng_state()
    trial.run(Signature.of(aten.uniform.default, (x,), {}, x.device), x.device)
    assert torch.equal(module.get_rng_state(), before)


def test_a_trial_is_unseen_by_autocast_modes_and_warnings():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError

    mixed = Signature.of(aten.mm.default, (ones(2, 2), ones(2, 2).bfloat16()), {}, trial.CPU)
    warning = Signature.of(aten.var.correction, (ones(2),), {"correction": 7}, trial.CPU)
    with torch.autocast("cpu"), warnings.catch_warnings(action="error"), Refusing():
        assert trial.error_of(mixed, trial.CPU) and not trial.error_of(warning, trial.CPU)


SELECTIONS = {
    "max": lambda x: (x[x > 0] * 2).max() + 1,
    "argmin of rows": lambda x: (x[:, x[0] > 0] * 2).argmin(1) + 1,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_reduction_of_a_selection_fuses_and_raises_if_that_is_empty(name, device):
    fn, x = SELECTIONS[name], torch.randn(3, 9, device=device)
    run = compiled(fn)
    with watching() as built:
        torch.testing.assert_close(run(x), fn(x))
    assert built.kernels and set(built.eager_calls) <= {"index", "nonzero"}
    assert_raises_alike(fn, run, [-x.abs()])
    torch.testing.assert_close(run(-x), fn(-x))


def test_a_graph_from_the_cache_keeps_its_checks(device, monkeypatch):
    monkeypatch.setattr(graph_cache.GraphCacheEntry, "read", READ_FROM_CACHE)
    fn, x = SELECTIONS["max"], torch.ones(3, device=device)
    compiled(fn)(x)
    torch.compiler.reset()
    with watching() as built:
        assert_raises_alike(fn, compiled(fn), [-x])
    assert not built.plans


def test_what_is_defined_on_an_empty_selection_gives_its_value(device):
    def fn(x):
        chosen = x[x > 0] * 2
        return chosen.sum(), chosen.mean(), chosen.softmax(0), (chosen > 1).all()

    x = torch.randn(9, device=device)
    assert_agrees(fn, [(x,), (-x.abs(),)], eager=["index"])


def test_a_dynamic_size_that_reaches_zero_raises(device):
    fn = lambda x: (x[3:] * 2).amax() + 1
    run = compiled(fn, dynamic=True)
    torch.testing.assert_close(run(x := torch.randn(9, device=device)), fn(x))
    with pytest.raises((RuntimeError, IndexError)):
        run(x[:3].clone())


@pytest.mark.parametrize(
    "fn", [lambda x, i, v: x.index_put((i,), v) * 2, lambda x, i, v: x.index_copy(0, i, v) * 2]
)
def test_dynamic_sizes_that_stop_matching_raise(fn, device):
    def arguments(indices, values):
        args = moved([torch.randn(20), torch.arange(indices), torch.randn(values)], device)
        for each in args[1:]:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return args

    run = compiled(fn)
    with watching() as built:
        for args in arguments(5, 5), arguments(7, 7):
            torch.testing.assert_close(run(*args), fn(*args))
    assert built.kernels and not built.eager_calls
    with pytest.raises((RuntimeError, IndexError), match=r"shape mismatch|Number of indices"):
        run(*arguments(7, 4))


def test_selected_values_may_broadcast_or_be_too_few(device):
    fn = lambda x, v: x.index_put((torch.arange(3, device=x.device),), v[v > 0]) * 2
    run, x = compiled(fn), torch.randn(5, device=device)
    for v in [1.0, 2, 3], [-1.0, 2, -3]:
        torch.testing.assert_close(run(x, v := torch.tensor(v, device=device)), fn(x, v))
    assert_raises_alike(fn, run, [x, -v])


def test_a_dynamic_number_that_overflows_raises(device):
    fn = lambda x, i: F.pad(x.scatter(0, i, i.size(0)), (1, 1), value=i.size(0)) * 2
    run, x = compiled(fn, dynamic=True), zeros(LONG).char().to(device)
    torch.testing.assert_close(run(x, i := zeros(100).to(device)), fn(x, i))
    assert_raises_alike(fn, run, [x, zeros(200).to(device)])


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_number_from_a_tensor_fuses_and_raises_if_it_overflows(interpreter):
    fn = lambda x, v: x.add(x, alpha=v.sum().item()).masked_fill(x > 0, v.prod().item())
    x, fitting = torch.randn(9), [torch.tensor([v], dtype=torch.float64) for v in (0.3, -torch.inf)]
    assert_agrees(fn, [(x, v) for v in fitting], eager=["local_scalar_dense"])
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(fn)(x, fitting[0] * 1e300)


TRACED_OTHERWISE = {
    "integers pooled on the CPU": (lambda x: F.max_pool1d(x, 2), zeros(1, 2, 8)),
    "too large a mask": (lambda x, m: (x * 2).masked_scatter_(m, m * 2.0), ones(3), ones(2, 3) > 0),
    "an outer product into a row": (lambda x: (x * 2).addr_(x, x), zeros(3)),
    "dropout of integers": (lambda x: F.dropout3d(x), zeros(2, 2, 2, 2)),
}


@pytest.mark.filterwarnings("ignore:fxfuse runs a graph in eager", "ignore:An output with one or more")
@pytest.mark.parametrize("name", TRACED_OTHERWISE)
def test_an_op_whose_traced_form_checks_less_raises(name):
    fn, *args = TRACED_OTHERWISE[name]
    for run in fn, torch.compile(fn, backend="fxfuse"):
        with pytest.raises(RuntimeError):
            run(*args)


def test_common_dynamic_programs_get_no_check(device):
    def fn(x, ids, table, weight):
        h = F.layer_norm(x + F.embedding(ids, table), (8,), weight).softmax(-1)
        h = torch.cat([h, h.roll(1, 1)], 1)[:, : ids.size(1)]
        return F.cross_entropy(h.flatten(0, 1), ids.flatten()), h.amax(1), F.pad(h, (0, 0, 1, 0))

    args = moved([torch.randn(3, 5, 8), torch.randint(8, (3, 5)), torch.randn(8, 8), torch.randn(8)], device)
    built = assert_agrees(fn, tuple(args), dynamic=True)
    targets = [getattr(step, "target", None) for plan in built.plans for step in plan.program.commands]
    assert not any(isinstance(target, size_checks.SizeCheck) for target in targets)


def test_a_plan_for_a_gpu_takes_no_notice_of_the_cpu():
    """The CPU has no softmax from half to float, and its clamp rejects a bound that CUDA's takes."""
    x = torch.ones(64, 64, dtype=torch.float16, device="meta")
    report = fxfuse.explain(lambda x: aten._softmax(x.clamp(max=1e5), 1, True), [x])
    assert report.kernels and not report.eager_calls


def test_the_gpu_has_the_last_word_and_is_never_given_an_index_out_of_range(monkeypatch):
    def asked(op, *args, rejecting=()):
        devices = []

        def attempt(call, device, settings):
            devices.append(device.type)
            return "no" if device.type in rejecting else None

        monkeypatch.setattr(trial, "_attempt", attempt)
        return trial.traced_error(op, tuple(moved(args, "meta")), {}, torch.device("meta")), devices

    softmax, norm, half = aten._softmax.default, aten.native_layer_norm.default, ones(4).half()
    assert asked(softmax, half, 0, False) == (None, ["cpu"])
    assert asked(softmax, half, 0, True, rejecting=["cpu"]) == (None, ["cpu", "meta"])
    assert asked(norm, half, [4], ones(4), None, 1e-5, rejecting=["meta"])[0] == "no"
    assert set(asked(aten.index_select.default, zeros(0), 0, zeros(2), rejecting=["cpu"])[1]) == {"cpu"}


def test_repeated_indices_store_one_value(device):
    def fn(i, x):
        stored = x.index_put((i,), x.new_full((), 3.0))
        return torch.zeros_like(x).scatter(0, i, 1.0) * 2, stored, x.index_copy(0, i, i * 0.5)

    assert_agrees(fn, (torch.randint(10, (5000,), device=device), torch.randn(12, device=device)), exact=True)


def test_the_last_of_repeated_indices_wins_as_on_the_cpu(interpreter):
    def fn(x, i, v):
        rows = x.index_copy(0, i[:, 0], v)
        across = x.t().scatter(1, i.t().contiguous(), v.t())
        return rows, rows[i[:, 0]] + 1, x.scatter(0, i, v), across, x.index_put((i[:, 0],), v)

    with interpreter_module.recording() as launches:
        assert_agrees(fn, (torch.randn(12, 5), torch.randint(10, (500, 5)), torch.randn(500, 5)), exact=True)
    assert any(launch.source.scatters and launch.grid > 1 for launch in launches)
