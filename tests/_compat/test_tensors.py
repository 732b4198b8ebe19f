import pytest
import torch
from torch._functorch._aot_autograd.runtime_wrappers import _FirstInvocationContext

from fxfuse._compat.tensors import without_aliasing_check
from tests._compat.support import expect_parameters, no_effect, not_needed


class Tagged(torch.Tensor):
    pass


def runs_in_a_first_call(context, x):
    try:
        with context():
            x.sin()
    except TypeError:
        return False
    return True


def test_the_check_in_a_first_call_fails_on_a_subclass_unless_it_was_turned_off():
    expect_parameters(_FirstInvocationContext, "__init__", "self")
    x = torch.ones(2).as_subclass(Tagged)
    with without_aliasing_check([x]):
        unchecked = _FirstInvocationContext()
    assert not runs_in_a_first_call(_FirstInvocationContext(), x), not_needed("`without_aliasing_check`")
    assert runs_in_a_first_call(unchecked, x), no_effect("`without_aliasing_check`")


def test_a_compiled_function_takes_a_subclass():
    x = torch.ones(2).as_subclass(Tagged)
    try:
        torch.compile(lambda x: x.sin(), backend="fxfuse", options={"on_error": "raise"})(x)
    except TypeError as error:
        pytest.fail(f"{no_effect('`without_aliasing_check`')} ({error})")
