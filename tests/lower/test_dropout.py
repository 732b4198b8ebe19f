"""The mask of CUDA's dropout, against curand's own headers."""

import pytest
import torch

from fxfuse.lower.dropout import PHILOX_MASK, threshold_and_scale
from tests.support import curand
from tests.support.agree import assert_agrees

pytestmark = pytest.mark.skipif(not curand.available(), reason="needs c++, and curand's headers")
signed = lambda x: x - (x >> 63 << 64)


@pytest.mark.parametrize(
    ("width", "seed", "offset"), [(4, 0, 0), (8, 2**64 - 3, 4 * (2**32 - 2)), (4, 2**32 + 1, 2**63 + 8)]
)
def test_the_mask_is_curands(width, seed, offset, device):
    threads, p, shape = 256, 0.3, (50, 104)  # each thread takes several turns
    key = torch.tensor([signed(seed), signed(offset)], device=device)
    below, _ = threshold_and_scale(p)
    fn = lambda key: PHILOX_MASK(key, shape, (1, shape[0]), width, threads, below)
    assert torch.equal(fn(key).t().flatten().cpu(), curand.kept(50 * 104, p, width, threads, seed, offset))
    for interpret in (True, False) if device == "cpu" else (False,):
        assert_agrees(fn, (key,), exact=True, options={"interpret": interpret})


@pytest.mark.parametrize("p", [1e-9, 1e-7, 0.1, 0.5, 0.999, 1 - 1e-12])
def test_the_threshold_is_where_curands_uniform_reaches_the_chance(p):
    below, _ = threshold_and_scale(p)
    bits = torch.tensor([below - 1, below])
    kept = bits.float() * 2**-32 + 2**-33 < torch.tensor(1 - p)
    assert kept.tolist() == [True, False]
