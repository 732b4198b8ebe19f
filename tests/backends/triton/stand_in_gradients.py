"""Backwards on the CUDA path, with CUDA graphs. Run by test_stand_in.py."""

import torch

from tests.promise.test_gradients import assert_like_eager, heads, leaf
from tests.support.fake_cuda import gpu, launch_log  # noqa: F401


def test_each_choice_of_outputs_has_its_own_cuda_graph():
    def scenario(fn):
        leaves, found = [torch.nn.Parameter(leaf("cuda", 3, 4)) for _ in range(3)], []
        for used in [0, 1] * 4:
            found += torch.autograd.grad(fn(*leaves)[used].sum(), leaves, allow_unused=True)
        return found

    assert_like_eager(scenario, heads, cudagraphs=True, interpret=False)
    assert gpu.replays == 6 + 2 + 2  # of the forward and each backward, after their first two calls
