"""Turns `backends=` into labelled `torch.compile` keywords."""

from collections.abc import Iterable, Mapping
from typing import Any

from fxfuse.options import MODES, Options
from fxfuse.tools.compare.result import EAGER

Keywords = dict[str, Any]


def parse(backends: Iterable[Any] | Mapping[str, Any]) -> dict[str, Keywords]:
    """The compiled arms. Eager is always there, and is not among them."""
    pairs: list[tuple[Any, Any]]
    if isinstance(backends, Mapping):
        pairs = list(backends.items())
    else:
        listed = [backends] if isinstance(backends, str) or callable(backends) else backends
        pairs = [(_name(backend), None if backend == EAGER else backend) for backend in listed]
    arms: dict[str, Keywords] = {}
    for label, given in pairs:
        if not isinstance(label, str):
            raise TypeError(f"an arm's label must be a string, not {label!r}")
        if isinstance(given, str) or callable(given):
            given = {"backend": given}
        if label == EAGER:
            if given and given != {"backend": EAGER}:
                raise ValueError(f"the label {EAGER!r} is the uncompiled reference's; choose another")
        elif not isinstance(given, Mapping):
            raise TypeError(f"arm {label!r} must be a dict of torch.compile keywords, not {given!r}")
        else:
            names = [label, *(f"{label} #{n}" for n in range(2, len(pairs) + 1))]
            arms[next(name for name in names if name not in arms)] = dict(given)
    return arms


def resolved(keywords: Keywords) -> Keywords:
    """With fxfuse's backend in place of its name, which torch knows only once fxfuse is installed."""
    if not is_fxfuse(keywords):
        return keywords
    from fxfuse.backend import backend

    return keywords | {"backend": backend}


def is_fxfuse(keywords: Keywords) -> bool:
    backend = keywords.get("backend")
    return backend == "fxfuse" or getattr(backend, "__module__", None) == "fxfuse.backend"


def replays_graphs(keywords: Keywords) -> bool:
    given = keywords.get("options") or {}
    options = dict(vars(given) if isinstance(given, Options) else given)
    options |= MODES.get(keywords.get("mode", ""), {})
    asked = any(on for name, on in options.items() if name in ("cudagraphs", "triton.cudagraphs"))
    return asked or keywords.get("backend") == "cudagraphs"


def fxfuse_options(keywords: Keywords) -> Options:
    return Options.parse(keywords.get("options"), keywords.get("mode"))


def describe(keywords: Keywords) -> str:
    """As Python, but with functions and rules by name, so that it is the same in every process."""
    return ", ".join(f"{name}={_show(value)}" for name, value in ({"backend": "inductor"} | keywords).items())


def _show(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    return repr(value) if isinstance(value, str | int | float | Options | None) else _name(value)


def _name(value: Any) -> str:
    if isinstance(value, str):
        return value
    return str(getattr(value, "__name__", None) or getattr(value, "name", None) or type(value).__name__)
