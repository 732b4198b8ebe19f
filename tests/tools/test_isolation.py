import gc
import random
import weakref

import pytest
import torch
from torch import nn

from fxfuse.tools.isolation import preserved, private_compile


class Backend:
    """Notes, for each graph, whether it has dynamic sizes, and counts the calls of what it returns."""

    def __init__(self):
        self.dynamic, self.calls = [], 0

    def __call__(self, gm, inputs):
        self.dynamic.append(any(isinstance(x, torch.SymInt) for x in inputs))

        def run(*args):
            self.calls += 1
            return gm(*args)

        return run


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def inner(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def broken(x):
    return inner(x + 1) * 2


def test_the_users_cache_and_history_of_sizes_are_not_seen():
    backend = Backend()
    users = torch.compile(broken, backend=backend)
    users(torch.ones(3))
    users(torch.ones(4))
    backend.dynamic.clear()
    with private_compile(broken, backend=backend) as compiled:
        assert torch.equal(compiled.function(torch.ones(4)), broken(torch.ones(4)))
    assert backend.dynamic == [False] * 4
    assert compiled.graphs == 4


@pytest.mark.parametrize("user_first", [True, False])
def test_the_users_cache_limit_and_history_are_left_alone(user_first):
    backend = Backend()
    users = torch.compile(broken, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        if user_first:
            users(torch.ones(3))
        for size in (5, 6, 7):
            with private_compile(broken, backend="eager") as compiled:
                compiled.function(torch.ones(size))
        users(torch.ones(3))
        assert backend.dynamic == [False] * 4
        users(torch.ones(3, dtype=torch.float64))
        assert backend.dynamic == [False] * 8


def test_it_compiles_frames_that_the_user_took_past_the_recompile_limit():
    users, own = Backend(), Backend()
    with torch._dynamo.config.patch(recompile_limit=1):
        for dtype in (torch.float32, torch.float64):
            torch.compile(broken, backend=users)(torch.ones(3, dtype=dtype))
        users.calls = 0
        with private_compile(broken, backend=own) as compiled:
            for dtype in (torch.float32, torch.float64):
                compiled.function(torch.ones(3, dtype=dtype))
    assert (own.calls, users.calls) == (8, 0)


def test_two_with_one_backend_share_nothing():
    with private_compile(broken, backend="eager") as a, private_compile(broken, backend="eager") as b:
        for compiled in (a, b, a, b):
            compiled.function(torch.ones(3))
        assert (a.graphs, b.graphs) == (4, 4)
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(inner)


@pytest.mark.parametrize("user_first", [True, False])
def test_what_it_compiled_is_freed(user_first):
    if user_first:
        torch.compile(broken, backend="eager")(torch.ones(3))
    made = []

    def backend(gm, inputs):
        run = lambda *args: gm(*args)
        made.append(weakref.ref(run))
        return run

    with private_compile(broken, backend=backend) as compiled:
        compiled.function(torch.ones(3))
    del compiled
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in made] == [None] * 4


@pytest.mark.parametrize("kind", ["function", "module", "in place", "torch function"])
def test_something_already_compiled_is_unwrapped(kind):
    users, own, model = Backend(), Backend(), nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    if kind == "in place":
        model.compile(backend=users)
    else:
        fn = {"function": lambda x: x + 1, "module": model, "torch function": torch.relu}[kind]
        model = torch.compile(fn, backend=users)
    with private_compile(model, backend=own) as compiled:
        compiled.function(torch.ones(3))
    assert (own.calls, users.calls) == (1, 0)


def test_a_function_that_the_user_disabled_stays_uncompiled():
    skipped = torch.compiler.disable(lambda x: x * 3, recursive=False)
    with private_compile(lambda x: skipped(x + 1), backend="eager") as compiled:
        compiled.function(torch.ones(3))
    assert compiled.graphs == 1


def test_it_raises_where_torch_compile_would_fall_back():
    def failing(gm, inputs):
        raise ValueError("no good")

    with (
        torch._dynamo.config.patch(suppress_errors=True),
        private_compile(broken, backend=failing) as compiled,
        pytest.raises(Exception, match="no good"),
    ):
        compiled.function(torch.ones(3))
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="turned off"):
        private_compile(broken, backend="eager").__enter__()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.steps, self.cache = nn.BatchNorm1d(4), 0, []
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.steps += 1
        self.cache.append(x)
        self.total = self.total + x.sum(0)
        return self.norm(x.mul_(2) + torch.rand_like(x)) * random.random()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("through_closure", [False, True])
def test_a_training_step_leaves_no_trace(device, through_closure):
    model = Stateful().to(device)
    model.norm.weight.grad = grad = torch.ones(4, device=device)
    source = torch.randn(3, 4, device=device, requires_grad=True)
    x = source.exp()
    fn = (lambda x: model(x)) if through_closure else model
    watched = lambda: [x, grad, *model.state_dict().values(), torch.get_rng_state()]
    before, versions, python = (
        [t.clone() for t in watched()],
        [t._version for t in watched()],
        random.getstate(),
    )
    with preserved(fn, (x,)) as (args, _, _):
        fn(*args).sum().backward()
    assert [t._version for t in watched()] == versions
    assert all(old.is_meta or torch.equal(old, new) for old, new in zip(before, watched()))
    assert (model.steps, model.cache, random.getstate()) == (0, [], python)
    assert model.norm.weight.grad is grad and model.norm.bias.grad is None and source.grad is None
    x.sum().backward()  # the user's own graph was neither freed nor invalidated


def test_arguments_keep_their_strides_and_aliasing():
    base = torch.arange(12.0).view(3, 4)
    column = base[:, 1]
    with preserved(torch.add, (base, [column, column]), {"t": base.t()}) as ((a, (b, c)), kwargs, _):
        assert b is c and (b.stride(), b.storage_offset(), kwargs["t"].stride()) == ((4,), 1, (1, 4))
        b.zero_()
        assert a[2, 1] == 0 == kwargs["t"][1, 2]
        a.unsqueeze_(0)
    assert torch.equal(base, torch.arange(12.0).view(3, 4))


def test_a_tensor_added_later_and_an_optimizer_are_restored_after_an_error():
    hidden, weight = torch.zeros(2), nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.AdamW([weight])
    with pytest.raises(KeyError), preserved(optimizer.step, ()) as (_, _, snapshot):
        optimizer.step()
        snapshot.add(hidden)
        hidden += 1
        raise KeyError
    assert not hidden.any() and weight.eq(1).all() and not optimizer.state


def test_sparse_inference_and_empty_tensors_are_accepted():
    with torch.inference_mode():
        frozen = torch.ones(3)
    sparse = torch.eye(2).to_sparse()
    with preserved(torch.add, (frozen, sparse, torch.ones(0))) as (args, _, _), torch.inference_mode():
        args[0].zero_()
        args[1].mul_(2)
    assert frozen.eq(1).all() and torch.equal(sparse.to_dense(), torch.eye(2))
