import pytest
import torch
from torch._subclasses import FakeTensorMode

from fxfuse._compat.fakes import correcting, laid_out_as_by_cudnn
from fxfuse.frontend.capture.dispatch import LAYOUTS, MISSING_FAKES
from fxfuse.frontend.capture.strides import with_eager_strides
from tests._compat.support import expect_parameters, fake_tensors, no_effect, not_needed

aten = torch.ops.aten
unchanged = lambda op, args, kwargs, result: result


def test_a_correction_sees_each_traced_call_and_none_inside_it():
    expect_parameters(FakeTensorMode, "dispatch", "self", "func", "types", "args", "kwargs")
    seen = []
    doubled = lambda op, args, kwargs, result: seen.append(op) or result.repeat(2)
    with fake_tensors(torch.ones(3)) as (x,), correcting(doubled):
        result = aten.silu.default(x)
    assert (seen, result.shape) == ([aten.silu.default], (6,)), no_effect("`correcting`")


def test_torchs_fake_strides_differ_from_eagers():
    real, strides = torch.ones(3, 1, 5).permute(2, 1, 0), lambda x: x.view(5, 1, 3, 1).stride()
    eagers = strides(real)
    with fake_tensors(real) as (x,):
        assert strides(x) != eagers, not_needed("the correction of a view's strides")
        with correcting(with_eager_strides):
            assert strides(x) == eagers, no_effect("`correcting`")


@pytest.mark.parametrize(
    "op, call",
    [
        (aten.multi_margin_loss_backward.default, lambda x: (x[0, 0, 0], x[0], x[0, :, 0].long(), 1, 1)),
        (aten.upsample_linear1d_backward.default, lambda x: (x, x.shape[2:], x.shape, False)),
    ],
    ids=["missing", "layout"],
)
def test_our_fake_kernels_take_dynamic_sizes_where_torchs_do_not(op, call):
    def keeps_sizes_dynamic():
        with fake_tensors(torch.ones(3, 4, 5), dynamic=True) as (x,):
            try:
                return (
                    isinstance(op(*call(x)).shape[-1], torch.SymInt)
                    and not x.fake_mode.shape_env.replacements
                )
            except RuntimeError:
                return False

    assert not keeps_sizes_dynamic(), not_needed(f"the fake kernel of {op}")
    with correcting(unchanged, LAYOUTS | MISSING_FAKES):
        assert keeps_sizes_dynamic(), no_effect("`correcting` with kernels")


def test_a_meta_convolution_keeps_channels_last_only_inside_the_patch():
    """The calls are alike, so each would find the last one's result in torch's cache of fake results."""
    image = torch.ones(2, 4, 6, 6, device="meta").contiguous(memory_format=torch.channels_last)

    def are_channels_last():
        with fake_tensors(image, torch.ones(4, 4, 1, 1, device="meta")) as (x, weight):
            settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
            y = aten.convolution(x, weight, None, *settings)
            dx, *_ = aten.convolution_backward(y, x, weight, None, *settings, [True, False, False])
            return [each.is_contiguous(memory_format=torch.channels_last) for each in (y, dx)]

    usual = are_channels_last()
    assert not all(usual), not_needed("`laid_out_as_by_cudnn`")
    with laid_out_as_by_cudnn():
        assert all(are_channels_last()), no_effect("`laid_out_as_by_cudnn`")
    assert are_channels_last() == usual
