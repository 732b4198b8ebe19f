"""For numerics="fast": half-precision values stay in float32 until they are stored."""

from dataclasses import replace

import torch

from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.expr import Expr, apply
from fxfuse.ir.index import transform
from fxfuse.ir.steps import Graph, Kernel


def elide_half_casts(graph: Graph) -> Graph:
    steps = tuple(_in_float32(step) if isinstance(step, Kernel) else step for step in graph.steps)
    return replace(graph, steps=steps)


def _in_float32(kernel: Kernel) -> Kernel:
    wide: dict[Expr, Expr] = {}

    def widened(x: Expr) -> Expr:
        return wide.get(x) or (x.to(torch.float32) if x.dtype in HALVES else x)

    def visit(x: Expr) -> Expr:
        if x.op == "cast" and x.args[0] in wide:
            return wide[x.args[0]]
        if x.dtype in HALVES and x.op == "cast":
            wide[x] = x.args[0]
        elif x.dtype in HALVES and x.op in ("add", "sub", "mul", "where"):
            exact = apply(x.op, *map(widened, x.args))
            # One op on loaded values rounds only once as it is, and takes two elements at a time.
            x = Expr("cast", (exact,), x.dtype) if any(arg in wide for arg in x.args) else x
            wide[x] = exact
        return x

    return kernel.with_roots(transform(kernel.roots, visit))
