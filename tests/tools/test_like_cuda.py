import torch

from fxfuse.tools.check_rule.like_cuda import LikeCuda
from tests.support.agree import STRICT
from tests.support.devices import computing_as_cuda


def with_numbers(x, half, brain):
    sums = [y for each in (half, brain) for y in (each + 0.1, each - 0.1, 0.1 - each)]
    return [x / 3, half / 0.7, brain / 0.7, half**3, half**-2, half.abs() ** 0.5, *sums]


def test_check_rule_imitates_the_arithmetic_that_kernels_have_on_cuda(interpreter):
    x = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    args = x, x.half(), x.bfloat16()
    with computing_as_cuda():
        kernels = torch.compile(with_numbers, backend="fxfuse", options=STRICT, fullgraph=True)(*args)
    with LikeCuda():
        imitated = with_numbers(*args)
    torch.testing.assert_close(imitated, kernels, rtol=0, atol=0)
    assert not torch.equal(kernels[0], x / 3)  # so CPU eager didn't compute them
