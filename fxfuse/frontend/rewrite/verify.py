"""The `verify` option: each rule and pass is held to its class on the first call's real tensors."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import MODE_CHANGES
from fxfuse.errors import VerifyError
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.definitions import Pass
from fxfuse.frontend.rewrite.facts import Facts, Kind
from fxfuse.frontend.rewrite.patch import Patch
from fxfuse.frontend.rewrite.sides import fault, same_draws
from fxfuse.frontend.rewrite.standard import Standard, standard_for
from fxfuse.ir.symbolic import traced_value
from fxfuse.numerics.accuracy import Fault, value_fault


class RewriteVerifier:
    """Runs the graph in eager, on copies of its inputs, as far as each rewrite needs."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.gm = gm
        self.inputs = [_concrete(each) for each in inputs]
        self._values: dict[fx.Node, Any] = {}
        self._outputs: list[Tensor] | None = None

    def check_rule(self, patch: Patch, facts: Facts, fast: bool) -> None:
        """Call this before the patch is committed."""
        rule, root, new = patch.rule, patch.last, patch.nodes()
        self._run_until(root, facts)
        self._outputs = None

        def side(nodes: list[fx.Node], results: Sequence[fx.Node], values: Mapping[str, Any]) -> list[Tensor]:
            known = {node: values[node.name] for node in patch.inputs}
            for node in nodes:
                known[node] = run_node(node, lambda x: known[x] if x in known else self._values[x])
            return [known[node] for node in results]

        before = functools.partial(side, sorted(set(patch.match.nodes) - set(patch.inputs)), patch.roots)
        after = functools.partial(side, new, patch.results)
        values = {node.name: self._values[node] for node in patch.inputs}
        standard = Standard(rule.numerics) if fast else standard_for(rule.numerics, patch.match.pattern)
        graded = patch.inputs if patch.needs_grad and not patch.keeps else ()
        grads = [node.name for node in graded if any(x.requires_grad for x in tensors_in(value_of(node)))]
        with patch.region.entered():
            found = fault(standard, before, after, values, grads)
        if found:
            line = (root.stack_trace or "").strip().splitlines()[-2:]
            raise VerifyError("\n".join([f"rule {rule.name!r} ({rule.numerics}): {found}", *line]), rule.name)

    def outputs(self, facts: Facts) -> list[Tensor]:
        """The graph's results, and its inputs as it leaves them."""
        if self._outputs is None:
            self._values.clear()
            output = self.gm.graph.output_node()
            self._run_until(output, facts)
            inputs = self.gm.graph.find_nodes(op="placeholder")
            self._outputs = tensors_in(fx.map_arg((output.args, inputs), self._values.__getitem__))
            self._values.clear()
        return self._outputs

    def check_pass(self, step: Pass, before: list[Tensor], facts: Facts) -> None:
        self._outputs = None
        for position, (got, want) in enumerate(zip(self.outputs(facts), before, strict=True)):
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                raise VerifyError(f"pass {step.name!r} changed the type of output {position}", step.name)
            if (place := value_fault(step.numerics, got, want)) is not None:
                found = Fault(f"output {position}", place, want, got)
                raise VerifyError(f"pass {step.name!r} ({step.numerics}): {found}", step.name)

    def arguments(self, node: fx.Node, facts: Facts) -> list[Any]:
        self._run_until(node, facts)
        return list(fx.map_arg(node.args, self._values.__getitem__))

    def _run_until(self, end: fx.Node, facts: Facts) -> None:
        if end in self._values or not self._values:
            placeholders = self.gm.graph.find_nodes(op="placeholder")
            self._values = dict(zip(placeholders, copy.deepcopy(self.inputs), strict=True))
        pending, node = [], end.prev
        while node.op != "root" and (node not in self._values or node.op == "placeholder"):
            if node.op != "placeholder":
                pending.append(node)
            node = node.prev
        with same_draws(self.inputs):
            for node in reversed(pending):
                info = facts.info.get(node) or facts.info[end]
                with info.region.entered():
                    self._values[node] = self._run(node, info.kind is Kind.OVERWRITE and node in facts.info)

    def _run(self, node: fx.Node, overwrites: bool) -> Any:
        if node.target in MODE_CHANGES:
            return None
        if node.op == "get_attr":
            return fx.Interpreter(self.gm, garbage_collect_values=False).fetch_attr(str(node.target))
        if node.op == "call_module":
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
            return copy.deepcopy(self.gm.get_submodule(str(node.target)))(*args, **kwargs)
        # A match may have the overwritten value as an input, so that stays as it was.
        return run_node(
            node, lambda x: self._values[x].clone() if overwrites and x is node.args[0] else self._values[x]
        )


def _concrete(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return traced_value(value)
    return value.detach() if isinstance(value, Tensor) else value
