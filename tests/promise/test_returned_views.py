"""Results whose elements share memory."""

import pytest
import torch

from tests.support.agree import assert_agrees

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
        eager={"unfold_backward", "index_add", "index_put"},
    )
