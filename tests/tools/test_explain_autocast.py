"""A plan for a GPU follows CUDA's autocast, with no CUDA tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import fxfuse
from fxfuse._compat.cuda_autocast import autocast_as_on_cuda
from fxfuse.frontend.rules.products import product_dtype


def dtypes(x, weight):
    with torch.autocast("cuda", torch.bfloat16):
        h = F.linear(x, weight)
        found = [
            h,
            h.relu(),
            h.softmax(-1),
            h.sum(),
            h.sum(dtype=torch.float16),
            h**2,
            h.atan2(h),
            h.atan2(x),
        ]
        found += [F.layer_norm(h, (8,)), h.norm(), x.double() @ weight.double()]
        with torch.autocast(x.device.type, enabled=False):
            found.append(x @ weight)
    return [each.dtype for each in [*found, x @ weight]]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ops_get_the_dtypes_that_cuda_tensors_get(device):
    with autocast_as_on_cuda():
        found = dtypes(*torch.ones(2, 8, 8, device=device))
        with FakeTensorMode():
            wanted = dtypes(torch.ones(8, 8, device="cuda"), torch.ones(8, 8, device="cuda"))
    assert found == wanted and found[:3] == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_mixed_precision_is_planned_as_if_its_casts_were_written_out(device):
    def mixed(x, weight):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return F.gelu(x @ weight).softmax(-1)

    written = lambda x, weight: F.gelu(x.bfloat16() @ weight.bfloat16()).float().softmax(-1)
    args = [torch.ones(64, 64, device=device, requires_grad=True) for _ in range(2)]
    constructor = torch.autocast.__init__
    found, wanted = (fxfuse.explain(fn, args, backward=True) for fn in (mixed, written))
    assert (found.launches, found.bytes_moved) == (wanted.launches, wanted.bytes_moved)
    assert "bfloat16" in found.kernels[0].source
    assert torch.autocast.__init__ is constructor and not torch.is_autocast_enabled("cuda")


def test_attention_is_left_to_its_library_and_not_for_a_random_stream():
    q = torch.ones(2, 4, 16, 32, device="meta", dtype=torch.bfloat16)
    (call,) = fxfuse.explain(F.scaled_dot_product_attention, (q, q, q)).eager_calls
    assert call.reason.startswith("attention")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_rules_see_the_dtype_that_autocast_gives_a_product(device):
    with autocast_as_on_cuda(), torch.autocast("cuda"):
        assert product_dtype(torch.ones(2, device=device)) == torch.float16
    assert product_dtype(torch.ones(2, device=device)) == torch.float32
