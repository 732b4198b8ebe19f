"""An ATen graph as plain data, with the layouts that tracing recorded, so that it can be planned later.

torch's `GraphPickler` takes no symbolic floats or booleans, and makes each view again through autograd.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxfuse._compat.storage import real_tensors, storage_of
from fxfuse._compat.symbolic import Symbolic

_KEPT_META = ("val", "desc", "stack_trace", "custom", "unbacked_bindings")


@dataclass(frozen=True)
class _Use:
    name: str


@dataclass(frozen=True)
class _Number:
    kind: type
    pytype: type
    expr: sympy.Basic
    hint: Any


@dataclass(frozen=True)
class _Tensor:
    storage: int
    layout: Any  # the offset, sizes and strides
    dtype: torch.dtype
    device: torch.device
    conj: bool
    neg: bool


class FrozenGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.symbols: tuple[dict[Any, Any], dict[Any, Any]] = {}, {}  # their traced values, and their ranges
        attributes = module.graph.find_nodes(op="get_attr")
        self.constants = {node.target: getattr(module, node.target) for node in attributes}
        self.nodes = []
        for node in module.graph.nodes:
            meta = {key: x for key, x in node.meta.items() if key in _KEPT_META or key.startswith("fxfuse")}
            self.nodes.append((node.op, node.name, node.target, self._freeze((node.args, node.kwargs, meta))))

    def _freeze(self, tree: Any) -> Any:
        def freeze(x: Any) -> Any:
            if isinstance(x, fx.Node):
                return _Use(x.name)
            if isinstance(x, Symbolic):
                env: Any = x.node.shape_env
                self.symbols = env.backed_var_to_val, env.var_to_range
                return _Number(type(x), x.node.pytype, x.node.expr, x.node.hint)
            if not isinstance(x, FakeTensor):
                return _map_fields(x, freeze)
            if x.layout != torch.strided or x.is_nested or x.is_quantized:
                raise pickle.PicklingError("it holds a tensor that isn't strided")
            layout = self._freeze((x.storage_offset(), tuple(x.shape), x.stride()))
            return _Tensor(storage_of(x), layout, x.dtype, x.device, x.is_conj(), x.is_neg())

        return fx.node.map_aggregate(tree, freeze)

    def thawed(self) -> fx.GraphModule:
        env, graph = ShapeEnv(), fx.Graph()
        env.backed_var_to_val.update(self.symbols[0])
        env.var_to_range.update(self.symbols[1])
        mode = FakeTensorMode(shape_env=env)
        nodes: dict[str, fx.Node] = {}
        storages: dict[int, torch.UntypedStorage] = {}

        def thaw(x: Any) -> Any:
            if isinstance(x, _Use):
                return nodes[x.name]
            if isinstance(x, _Number):
                return x.kind(SymNode(x.expr, env, x.pytype, x.hint))
            if not isinstance(x, _Tensor):
                return _map_fields(x, thaw)
            storage = storages.setdefault(x.storage, torch.UntypedStorage(0, device="meta"))
            offset, sizes, strides = fx.node.map_aggregate(x.layout, thaw)
            tensor = torch.empty(0, dtype=x.dtype, device="meta").set_(storage, offset, sizes, strides)
            torch._C._set_conj(tensor, x.conj)
            torch._C._set_neg(tensor, x.neg)
            return FakeTensor(mode, tensor, x.device)

        with real_tensors(), env.suppress_guards():
            for op, name, target, parts in self.nodes:
                args, kwargs, meta = fx.node.map_aggregate(parts, thaw)
                nodes[name] = graph.create_node(op, target, args, kwargs, name)
                nodes[name].meta = dict(meta)
        return fx.GraphModule(self.constants, graph)


def _map_fields(x: Any, convert: Callable[[Any], Any]) -> Any:
    """A record in a node's meta may hold traced values too."""
    if isinstance(x, type) or not is_dataclass(x):
        return x
    return replace(x, **fx.node.map_aggregate(vars(x), convert))  # type: ignore[type-var]
