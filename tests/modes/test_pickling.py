import copy
import pickle

import pytest
import torch

from fxfuse.modes import Descriptor, Plan


@pytest.mark.parametrize("rows", [4, 256])
def test_a_plan_that_has_run_can_be_pickled_and_copied(rows):
    x = torch.randn(rows, 256)
    plan = Plan.reduce(Descriptor(tuple(x.shape), x.stride(), x.dtype, "ij", x.device), "i")
    wanted = plan(x, alpha=2.0)
    for other in (pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        assert torch.equal(other(x, alpha=2.0), wanted)
        assert bool(other._programs) == (rows == 256)
