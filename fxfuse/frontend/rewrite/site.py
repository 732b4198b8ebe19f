"""What a replacement can ask about the place where it is being tried, to judge whether it pays."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor, fx

from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rewrite.facts import Facts
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.frontend.rewrite.match import Match
from fxfuse.ir.backend import Backend


@dataclass(frozen=True)
class Site:
    facts: Facts
    backend: Backend
    fast: bool
    match: Match | None = None  # None in a pass
    costs: bool = True  # `check_rule` asks whether a rule is right, not whether it pays
    on_miss: Callable[[fx.Node, str], None] = lambda node, reason: None  # a pass tells `why` what stopped it

    def node(self, tensor: Tensor) -> fx.Node:
        """The node of one of the rule's arguments."""
        assert self.match is not None
        return next(node for node in self.match.inputs() if value_of(node) is tensor)

    def mark(self, key: str, value: object) -> None:
        """Annotate the replacement's nodes, which inherit from the root of the match."""
        assert self.match is not None
        meta = self.match.root.meta
        meta["custom"] = {**meta.get("custom", {}), key: value}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Site | None] = ContextVar("site", default=None)


def current_site() -> Site | None:
    """None when a replacement is called as a plain function."""
    return _current.get()


def is_fast() -> bool:
    """Whether `numerics="fast"` allows a rule to add or drop a rounding."""
    site = current_site()
    return site is not None and site.fast


def on_cuda(x: Tensor) -> bool:
    """Whether it is on a GPU, or stands for a tensor that is, as in `explain` and `check_rule`."""
    site = current_site()
    return x.is_cuda or (site is not None and site.backend.like_cuda and site.backend.fuses_on(x.device))


def worthwhile(pays: Callable[[Site], bool], reason: str) -> None:
    """Like `require(pays(site))`, for a condition that is about speed and not about being right."""
    site = current_site()
    if site is not None and site.costs and not pays(site):
        raise Miss(f"it would not pay: {reason}")
