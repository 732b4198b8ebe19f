"""The options of one compilation, and their validation."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {"fuse": False},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"cudagraphs": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
_CHOICES = {
    "numerics": ("eager", "fast"),
    "memory": ("reuse", "naive", "arena"),
    "on_error": ("eager", "raise"),
}


@dataclass(frozen=True)
class Options:
    """See docs/options.md for what each one means."""

    fuse: bool = True
    fusion_threshold: int = 2
    numerics: Literal["eager", "fast"] = "eager"
    rules: tuple[Any, ...] = ()
    disable: tuple[str, ...] = ()
    max_rewrites: int | None = None
    freeze: bool = False
    policy: Callable[[Any], bool | None] | None = field(default=None, repr=False)  # it has an address
    memory: Literal["reuse", "naive", "arena"] = "reuse"
    cudagraphs: bool = False
    autotune: bool = False
    interpret: bool = False
    verify: bool = False
    on_error: Literal["eager", "raise"] = "eager"

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if name in _CHOICES:
                check_choice(f"value for {name!r}:", value, _CHOICES[name])
            elif isinstance(option.default, bool):
                _expect(isinstance(value, bool), name, "True or False", value)
            elif isinstance(option.default, tuple):
                _expect(isinstance(value, list | tuple), name, "a list", value)
                object.__setattr__(self, name, tuple(value))
        threshold, limit = self.fusion_threshold, self.max_rewrites
        _expect(type(threshold) is int and threshold >= 1, "fusion_threshold", "an integer from 1", threshold)
        counts = limit is None or (type(limit) is int and limit >= 0)
        _expect(counts, "max_rewrites", "None or an integer from 0", limit)
        _expect(all(isinstance(name, str) for name in self.disable), "disable", "names", self.disable)
        _expect(self.policy is None or callable(self.policy), "policy", "None or a function", self.policy)

    @property
    def fast(self) -> bool:
        return self.numerics == "fast"

    @staticmethod
    def parse(options: Mapping[str, Any] | Options | None = None, mode: str | None = None) -> Options:
        """Validate what a user passed as `options=` and `mode=`."""
        if isinstance(options, Options):
            return options
        if options is not None and not isinstance(options, Mapping):
            raise ValueError(f"options must be a dict, not {options!r}")
        mode = "default" if mode is None else mode
        check_choice("mode", mode, MODES)
        for name in options or ():
            check_choice("option", name, [option.name for option in fields(Options)])
        return Options(**{**MODES[mode], **(options or {})})


def check_choice(kind: str, given: Any, valid: Collection[str]) -> None:
    """Raise a ValueError that lists the valid names, unless `given` is one of them."""
    if isinstance(given, str) and given in valid:
        return
    close = difflib.get_close_matches(str(given), valid, n=1)
    guess = f"; did you mean {close[0]!r}?" if close else "."
    raise ValueError(f"unknown {kind} {given!r}{guess} Valid: {', '.join(valid)}")


def _expect(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"option {name!r} must be {wanted}, not {value!r}")
