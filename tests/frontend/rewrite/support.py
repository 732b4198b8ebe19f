"""Rewrites a function's graph, and holds the result against eager."""

import copy
import warnings
from dataclasses import dataclass, field

import torch

from fxfuse.backends.triton.backend import TritonBackend
from fxfuse.errors import RuleWarning
from fxfuse.frontend.rewrite import rewrite
from fxfuse.frontend.rules import steps_for
from fxfuse.ir.backend import NO_KERNELS
from fxfuse.options import Options
from tests.support.agree import assert_same, observe

GPU = TritonBackend(torch.device("cpu"), like_cuda=False)
LIKE_CUDA = TritonBackend(torch.device("cpu"), like_cuda=True)
SPECIAL = [0.0, -0.0, 1.0, -2.5, float("inf"), -float("inf"), float("nan"), 3e38, 1e-40, 6e4, 1e-7]


@dataclass
class Rewritten:
    fired: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    @property
    def code(self):
        return "".join(gm.code for gm in self.graphs)


def rewritten(
    fn, *args, exact=True, target=NO_KERNELS, dynamic=None, aot=False, calls=(), tolerance=None, **options
):
    """Values, gradients, strides, aliasing and writes must be eager's. A skipped rule is an error.

    The edited graph runs in eager, which shows the rules' own doing and is quick, or with `aot` through
    AOTAutograd. `calls` are further arguments for the same compiled function.
    """
    result = Rewritten()

    def backend(gm, inputs):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*was skipped", RuleWarning)
            result.fired += rewrite(
                gm, steps_for(Options(**options)), Options(**options), target, inputs=inputs
            )
        gm.graph.lint()
        result.graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs) if aot else gm.forward

    torch.compiler.reset()
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    for call in (args, *calls):
        want = observe(fn, copy.deepcopy(call))
        assert_same(observe(compiled, copy.deepcopy(call)), want, exact, **(tolerance or {}))
    return result


def fired(fn, *args, **keywords):
    return rewritten(fn, *args, **keywords).fired


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def special(dtype=torch.float32):
    return torch.tensor(SPECIAL).to(dtype).requires_grad_()


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)
