"""The `verify` option: compares what each kernel stores with the eager ops that it replaces.

Those ops run on what earlier commands really produced, so a difference is charged to one kernel alone.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse.errors import VerifyError
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.dtypes import FLOAT8
from fxfuse.ir.expr import walk
from fxfuse.ir.launches import Launch
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.sizes import span
from fxfuse.ir.steps import Call, leaves, reachable
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.dropout import PHILOX_KEY, key_from
from fxfuse.lower.nodes import is_view, tensors_of
from fxfuse.lower.table import LOWERINGS
from fxfuse.numerics.accuracy import Fault, value_fault
from fxfuse.numerics.reference import in_float64
from fxfuse.schedule.plan import Plan

aten = torch.ops.aten
FLIPPED = 0.01  # of the integers, booleans and float8s that are computed from rounded values may differ


class KernelVerifier:
    def __init__(self, module: fx.GraphModule, plan: Plan, args: Sequence[Any], fast: bool) -> None:
        self.module, self.plan, self.fast = module, plan, fast
        self.nodes = list(module.graph.nodes)
        commands = enumerate(plan.program.commands)
        self.last_writer = {value: at for at, command in commands for value in command.writes}
        written = {value.storage for value in self.last_writer}
        arguments = zip(module.graph.find_nodes(op="placeholder"), plan.program.graph.inputs, args)
        self.known = {node: _copy(arg) if value in written else arg for node, value, arg in arguments}

    def __call__(self, position: int, written: list[Any]) -> None:
        command = self.plan.program.commands[position]
        if isinstance(command, Call):
            results = map(_copy, written)
            nested = command.result and fx.node.map_aggregate(command.result, lambda _: next(results))
            node = self.nodes[command.origin.position]
            if node.target is PHILOX_KEY:
                self.known[node] = key_from(*nested)
            elif node.target is command.target:  # and not a step of it, as a scatter's sort is
                self.known[node] = nested
            return
        checked = []
        for buffer, got in zip(command.writes, written):
            if isinstance(buffer, Buffer) and buffer.traced_as and self.last_writer[buffer] == position:
                node, index = self.nodes[buffer.traced_as[0]], buffer.traced_as[1]
                # An op whose sizes alone are needed may be a draw, which must not advance the stream twice.
                with torch.random.fork_rng([got.device] * got.is_cuda):
                    self.check(command, node, index, got)
                if isinstance(node.meta["val"], Tensor):
                    checked.append((node, got))
        self.known.update((node, _copy(got)) for node, got in checked)

    def check(self, launch: Launch, node: fx.Node, index: int, got: Tensor) -> None:
        want = leaves([self.evaluate(node)])[index]
        # Eager may have to compute again what the kernel loads from a buffer of the scheduler's.
        own = {self.nodes[origin.position] for origin in launch.origins}
        others = [each for each in self.needed(node) if each not in own and not is_view(each)]
        rounded = _rounds_otherwise(launch) or any(map(tensors_of, others)) or any(map(_combines, own))
        numerics = "relaxed" if self.fast else "reorder" if rounded else "exact"
        may_flip = numerics != "exact" and (want.dtype in FLOAT8 or not want.is_floating_point())
        if want.dtype in FLOAT8:  # which few ops take
            got, want = got.float(), want.float()
        if may_flip and ((got != want) & ~(got.isnan() & want.isnan())).sum() <= FLIPPED * want.numel():
            return
        if numerics == "reorder" and want.dtype == torch.float64:  # nothing wider can judge between the two
            got, want = got.float(), want.float()
        place = value_fault(numerics, got, want, lambda nudge: leaves([self.evaluate(node, nudge)])[index])
        if place is not None:
            kernel = self.plan.kernels[launch]
            lines = "".join(f"\n  {line}" for line in kernel.lines)
            message = f"kernel {kernel.name} differs from eager: {Fault(node.name, place, want, got)}{lines}"
            raise VerifyError(message, kernel.name)

    def needed(self, root: fx.Node) -> list[fx.Node]:
        """The nodes between it and the known values, in order."""
        return sorted(reachable([root], lambda node: set(node.all_input_nodes) - self.known.keys()))

    def evaluate(self, root: fx.Node, nudge: int | None = None) -> Any:
        """With a `nudge`, in float64, and unless it is 0 with each operand moved a little."""
        widen = None if nudge is None else in_float64(nudge)
        values: dict[fx.Node, Any] = {}

        def operand(x: Any) -> Any:
            found = (values[x] if x in values else self.known[x]) if isinstance(x, fx.Node) else x
            if widen and isinstance(found, Tensor):
                return _copy(found, widen) if found.is_floating_point() else found
            return widen(found) if widen else found

        for node in self.needed(root):
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)  # type: ignore[misc]
            op: Any = aten.copy.default if node.target is aten.copy_.default else node.target
            result = operator.attrgetter(op)(self.module) if node.op == "get_attr" else op(*args, **kwargs)
            changes_layout = node.meta.get(GENERATED) and op is aten.clone.default
            values[node] = _laid_out(result, node.meta["val"]) if changes_layout else result
        return values[root]


def _rounds_otherwise(launch: Launch) -> bool:
    """Whether it has more than the arithmetic that gives eager's very bits."""
    nodes = walk(root for member in launch.members for root in member.kernel.roots)
    return any(x.op in PRIMITIVES and not PRIMITIVES[x.op].basic for x in nodes)


def _combines(node: fx.Node) -> bool:
    """Whether it is a reduction, a pooling or their like."""
    return node.target in LOWERINGS and not LOWERINGS[node.target].recomputable


def _copy(x: Any, change: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    """With the same strides, so that the graph's views apply to it."""
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return x
    flat = x.as_strided([span(x.shape, x.stride())], [1])
    return change(flat).as_strided(x.shape, x.stride())


def _laid_out(x: Tensor, traced: Tensor) -> Tensor:
    order = traced.dim_order()
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
