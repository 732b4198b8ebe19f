import torch
from torch._dynamo import callback_handler
from torch._dynamo.callback import CallbackTrigger
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable

from fxfuse._compat.frames import retrace_with
from fxfuse.frontend.capture.tensor_scalars import FORMS
from tests._compat.support import expect_parameters, no_effect, not_needed, targets

MARKS = {
    "add_": ("alpha", lambda self, other, *, alpha: self.sin()),
    torch.addcdiv: ("value", lambda input, tensor1, tensor2, *, value: input.cos()),
}


def traces(retrace):
    """The calls in each graph that Dynamo makes of a method and a function with a tensor for a number."""
    graphs = []

    def backend(gm, inputs):
        graphs.append(targets(gm.graph))
        if retrace:
            retrace_with(MARKS)
        return gm.forward

    function = lambda x, y, rate: torch.addcdiv(x.add_(y, alpha=rate), y, y, value=rate)
    torch.compile(function, backend=backend)(torch.ones(2), torch.ones(2), torch.tensor(2.0))
    return graphs


def test_dynamo_has_a_handler_for_each_op_that_is_kept_whole():
    expect_parameters(TorchInGraphFunctionVariable, "_get_handlers")
    for op in FORMS:
        if isinstance(op, str):
            expect_parameters(TensorVariable, f"method_{op}", "self", "tx")
        else:
            assert op in TorchInGraphFunctionVariable._get_handlers(), not_needed(
                f"the form of {op.__name__}"
            )


def test_a_second_trace_has_our_forms_where_the_first_took_the_ops_apart():
    first, *later = traces(retrace=True)
    assert first != ["add_", torch.addcdiv], not_needed("`retrace_with`")
    assert later == [["sin", "cos"]], no_effect("`retrace_with`")
    assert not callback_handler.end_callbacks, "Dynamo no longer runs its end callbacks after a frame"


def test_the_next_frame_is_traced_as_usual_while_another_compile_holds_back_the_end_callbacks():
    ended = []
    with callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, "0/0"):
        first, _ = traces(retrace=True)
        callback_handler.register_end_callback(ended.append)
        assert traces(retrace=False) == [first]
    assert len(ended) == 1 and callback_handler.end_callbacks == [ended.append]
    callback_handler.remove_end_callback(ended.append)


def test_factories_use_the_default_device():
    def devices(backend):
        torch.compiler.reset()
        make = lambda x: [x + 1, torch.arange(3), torch.eye(2), torch.rand(2)]
        with torch.device("meta"):
            return {each.device.type for each in torch.compile(make, backend=backend)(torch.ones(2))}

    assert devices("fxfuse") == {"meta"}, no_effect("`ignored_default_device`")
    if torch.__version__ < "2.12":  # 2.14 does this itself
        assert devices("aot_eager") != {"meta"}, not_needed("`ignored_default_device`")
