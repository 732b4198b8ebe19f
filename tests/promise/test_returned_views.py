"""Results whose elements share memory, with each other or with an argument."""

import pytest
import torch

from tests.support.agree import assert_agrees
from tests.support.scenarios import like_eager, random, with_gradients

VIEWS = {
    "unfold": lambda x: x.unfold(1, 4, 2),
    "as_strided": lambda x: x.as_strided((4, 5), (2, 1)),
    "expand": lambda x: x[:, :1].expand(2, 5, 3),
}


@pytest.mark.parametrize("name", VIEWS)
def test_each_element_of_an_overlapping_result_has_its_own_gradient(name, device):
    x = torch.randn(2, 6, 3, device=device, requires_grad=True)
    assert_agrees(
        lambda x: (VIEWS[name](x.sin() * 3), x.cos()),
        (x,),
        eager={"unfold_backward", "index_add", "index_put", "sort", "searchsorted"},
    )


@like_eager
def test_a_part_of_a_written_argument_is_a_view_of_it(compile, device):
    def fn(x, y, z, w):
        with torch.no_grad():
            w.mul_(2)
        return x.add_(w).split(1)[1], y.mul_(3).unbind(1)[2][1:], *z.chunk(2), w.chunk(2)[0]

    v, w = random(device, 2, 4, grad=True), random(device, 2, 4, grad=True)
    args = random(device, 2, 4), v * 2, v.sin(), w
    return args, with_gradients(compile(fn)(*args), v, w)
