"""Ops that Dynamo takes apart round as eager does. Calls that only look like their parts are left alone."""

import pytest
import torch
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.support.agree import STRICT, assert_agrees

SOURCE = """
def fn(a, b, c, d, e, f, g, h, x, y):
    scaled = {"value": 0.3}
    a.addcmul_(x, y, **scaled); b.add_(x * y * 0.3)
    c.addcdiv_(
        x, y, value=0.3
    )
    d.add_(x, alpha=0.3); alpha = 0.3; e.add_(torch.mul(x, alpha))
    f.add_(torch.mul(torch.div(x, y), 0.3))  # not addcdiv_
    torch._foreach_lerp_([g], [x], 0.7); torch._foreach_add_([h], torch._foreach_mul(torch._foreach_sub([x], [h]), 0.7))
    return torch.addcdiv(a, x, y, value=0.3), torch.add(a, torch.mul(torch.div(x, y), 0.3))
"""  # noqa: E501


def operands(count, dtype, device):
    return tuple(torch.randn(256, device=device).to(dtype) for _ in range(count))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_in_place_ops_that_dynamo_takes_apart_round_once(dtype, device):
    def fn(a, b, c, d, x, y):
        a.addcmul_(x, y, value=0.3)
        b.addcdiv_(x, y, value=0.3)
        c.add_(x, alpha=0.3)
        torch._foreach_lerp_([d], [x], 0.3)

    args = operands(6, dtype, device)
    assert_agrees(fn, args, exact=True, eager={"add"} if (device, dtype) == ("cpu", torch.bfloat16) else ())


@pytest.mark.parametrize("weight", [0.3, 0.8], ids=["from the start", "from the end"])
def test_a_foreach_lerp_by_a_number_rounds_once(weight, device):
    def fn(a, b, x):
        torch._foreach_lerp_([a, b], [x, x], weight)

    assert_agrees(fn, operands(3, torch.bfloat16, device), exact=True)


@pytest.mark.parametrize(("dtype", "has_source"), [(torch.float32, True), (torch.bfloat16, False)])
def test_results_depend_on_neither_names_nor_lines_nor_source(dtype, has_source, device, tmp_path):
    path, names = tmp_path / "program.py", {"torch": torch}
    if has_source:
        path.write_text(SOURCE)
    exec(compile(SOURCE, str(path), "exec"), names)
    eager = {"add"} if (device, dtype) == ("cpu", torch.bfloat16) else ()
    assert_agrees(names["fn"], operands(10, dtype, device), exact=True, eager=eager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_in_the_place_of_numbers_round_as_numbers_do(dtype, device):
    def fn(a, b, c, d, x, y, rate, count):
        a.addcmul_(x, y, value=rate)
        b.addcdiv_(x, y, value=rate)
        if dtype == torch.float32:  # the CPU rounds a 16-bit sum's alpha in some elements only
            c.add_(x, alpha=rate)
        torch._foreach_lerp_([d], [x], rate)
        powers = torch._foreach_pow(count.double(), [x[0] * 0 + 2])
        return torch.addcdiv(c, x, y, value=rate), powers, torch.full((2,), count, device=x.device)

    numbers = torch.tensor(0.7, dtype=torch.float64, device=device), torch.tensor(3, device=device)
    assert_agrees(fn, (*operands(6, dtype, device), *numbers), exact=True)


def test_ops_are_restored_in_a_checkpoint_and_past_a_graph_break():
    def inner(x, y):
        return (x * 2).addcmul_(x, y, value=0.3) + torch.addcdiv(x, x, y, value=0.3)

    def fn(x, y):
        z = torch.addcdiv(x, x, y, value=0.3)
        torch._dynamo.graph_break()
        return checkpoint(inner, z, y, use_reentrant=False)

    args = operands(2, torch.bfloat16, "cpu")
    assert torch.equal(torch.compile(fn, backend="fxfuse", options={"on_error": "raise"})(*args), fn(*args))


def test_dynamo_is_as_it_was_afterwards_even_if_the_compile_fails():
    def fn(x):
        return torch.addcdiv(x, x, x, value=0.3)

    def failing(gm, inputs):
        fxfuse.backend.backend(gm, inputs, options=STRICT | {"interpret": False})
        raise ValueError("after the second trace")

    handlers = TorchInGraphFunctionVariable._get_handlers()
    before = dict(handlers)
    with pytest.raises(Exception, match="after the second trace"):
        torch.compile(fn, backend=failing)(torch.ones(3))
    assert handlers == before and not torch._dynamo.callback_handler.end_callbacks


def test_a_second_trace_is_not_reported_as_a_second_graph():
    fn, args = lambda x, y: torch.addcdiv(x, x, y, value=0.3) * 2 + 1, operands(2, torch.float32, "cpu")
    assert "addcdiv" in str(fxfuse.explain(fn, args))
    assert "graph breaks" not in str(fxfuse.why("dead_code", fn, args))
