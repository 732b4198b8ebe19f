"""Decides whether a backend's results are eager's, up to rounding and chance."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from fxfuse.frontend.rewrite.guards import describe
from fxfuse.numerics.accuracy import allowance
from fxfuse.numerics.distance import Distance, distance
from fxfuse.numerics.reference import NARROW, Float64, Jitter
from fxfuse.tools.compare import chance
from fxfuse.tools.compare.result import Agreement
from fxfuse.tools.compare.subject import Observation, Subject

log = logging.getLogger(__name__)

# Times the error that fxfuse allows itself. Other backends never made that promise, and two fair orders
# of summation differ by 2 or so.
LEEWAY = 2
LEEWAY_FOR_NOISE = 50  # where eager has no correct digit, as in a gradient that is zero in theory
# An error below this passes whatever eager's is: one ulp in half precision, and in the wider types
# what a long sum in another order loses.
FLOOR = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-11}
FEW = 64  # with fewer elements than this, eager's error may be far below its usual size by luck
JITTERS = 8
LARGER_JITTER = 8  # ulp: about what the roundings of a deep network add up to
JUMP = 10  # times what a smooth program would move


class Judge:
    """Holds eager's results and the float64 ones, and compares an arm's with them."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.eager = self._observe_eager()
        self._exact: dict[str, Any] = {}
        self._eagers: dict[str, Distance] = {}  # eager's own distance from each of those
        self._eagers_rows: dict[str, Any] = {}  # statistics of its random draws, kept for the next check
        seen = self.eager.items() | self.eager.untouched
        self._narrow = {x.dtype for x in seen.values() if isinstance(x, Tensor)}
        try:
            self._find_exact()
        except Exception as error:  # an op with no float64 kernel, or too little memory
            log.info("no float64 reference: %s", error)

    def _observe_eager(self, **keywords: Any) -> Observation:
        with torch.compiler.set_stance("force_eager"):
            return self._subject.observe(self._subject.fn, **keywords)

    def _find_exact(self) -> None:
        mode = Float64(self._subject.state().values())
        exact = self._observe_eager(substitution=mode).items()
        self._narrow |= mode.narrow
        # float64 draws other random numbers, so it says nothing of what depends on them.
        other = self._observe_eager(seed=1).items() if self.eager.random else None
        for name, value in self.eager.items().items():
            comparable = isinstance(value, Tensor) and getattr(exact.get(name), "shape", None) == value.shape
            if comparable and (other is None or _equal(value, other.get(name))):
                self._exact[name] = exact[name].contiguous()
                self._eagers[name] = distance(value, self._exact[name], value)

    def judge(self, observed: Observation, run: Callable[..., Any]) -> Agreement:
        """`run` is called again only for a random program whose results are not eager's."""
        theirs, ours = self.eager.items(), observed.items()
        # A tensor that only one of them wrote to is compared with its old contents.
        wanted = {name: x for name, x in self.eager.untouched.items() if name in ours} | theirs
        found = {name: x for name, x in observed.untouched.items() if name in theirs} | ours
        differing = [name for name in wanted | found if not _equal(wanted.get(name), found.get(name))]
        distances = self._eagers | {
            name: distance(found[name], self._exact.get(name, eager), eager)
            for name in differing
            if isinstance(eager := wanted.get(name), Tensor)
            and _describe(eager) == _describe(found.get(name))
        }
        checked = {n: self._fault(n, wanted.get(n), found.get(n), distances.get(n)) for n in differing}
        faults = {name: fault for name, fault in checked.items() if fault}
        method = "close" if differing else "same bits"
        if faults and self.eager.random:
            method, faults = "same distribution", self._distribution_faults(run, faults)
        errors = [self._error(names, distances) for names in (self.eager.outputs, self.eager.gradients)]
        if not faults:
            return Agreement(True, method, *errors)
        (name, fault), more = next(iter(faults.items())), len(faults) - 1
        return Agreement(False, f"{name} {fault}" + (f", and {more} more" if more else ""), *errors)

    def _fault(self, name: str, eager: Any, found: Any, ours: Distance | None) -> str | None:
        if isinstance(eager, float) and isinstance(found, float):  # from `.item()`, of unknown precision
            close = math.isclose(eager, found, rel_tol=self._floor(torch.tensor(eager)))
            return None if close else f"is {found!r}, not {eager!r}"
        if ours is None or _describe(eager) != _describe(found):
            return f"is {_describe(found)}, not {_describe(eager)}"
        theirs = self._eagers.get(name, Distance())
        if ours.misplaced:
            return f"has NaN or infinity where eager has not, or the reverse ({ours.misplaced:,} elements)"
        if _within(ours, theirs, self._floor(eager)):
            return None
        if name in self._sensitivity and _within(ours, self._sensitivity[name], 0):
            return None
        if name not in self._exact:
            return f"differs from eager by {ours.overall:.1e} overall and {ours.worst:.1e} at worst"
        return (
            f"has an error of {ours.overall:.1e} overall and {ours.worst:.1e} at worst, "
            f"where eager has {theirs.overall:.1e} and {theirs.worst:.1e}"
        )

    def _floor(self, eager: Tensor) -> float:
        if not (eager.is_floating_point() or eager.is_complex()):
            return 0
        own = FLOOR.get(eager.dtype.to_real(), FLOOR[torch.bfloat16])
        return max(own, FLOOR[self._narrowest]) if eager.numel() < FEW else own

    @property
    def _narrowest(self) -> torch.dtype:
        return next((dtype for dtype in NARROW if dtype in self._narrow), torch.float64)

    @functools.cached_property
    def _sensitivity(self) -> dict[str, Distance]:
        """How far eager moves when its inputs move by an ulp.

        One ReLU or maximum that falls the other way can outweigh all the rounding in float32. Half
        precision has so many of those that eager's error shows them, if there is a float64 result.
        """
        shows_in_error = self._narrowest.itemsize == 2 and self._exact and not self.eager.random
        size = torch.finfo(torch.float32 if shows_in_error else self._narrowest).eps
        found = self._farthest(size)
        # An ulp doesn't always find such a kink. One that a larger nudge finds shows as a jump.
        for name, step in self._farthest(size * LARGER_JITTER).items():
            if name in found and step.overall > JUMP * LARGER_JITTER * found[name].overall:
                found[name] = step
        return found

    def _farthest(self, size: float) -> dict[str, Distance]:
        found: dict[str, Distance] = {}
        for seed in range(JITTERS):
            with contextlib.suppress(Exception):  # the program may refuse such inputs
                moved = self._observe_eager(substitution=Jitter(self._subject.state().values(), size, seed))
                for name, eager in self.eager.items().items():
                    if isinstance(eager, Tensor) and _describe(eager) == _describe(moved.items()[name]):
                        step = distance(moved.items()[name], eager, eager)
                        found[name] = max(step, found.get(name, step), key=lambda each: each.overall)
        return found

    def _distribution_faults(self, run: Callable[..., Any], suspects: dict[str, str]) -> dict[str, str]:
        """Those of `suspects` whose statistics, over many seeds, are not eager's either."""
        eager = self.eager.untouched | self.eager.items()
        names = [name for name in suspects if isinstance(eager.get(name), Tensor | int | float | None)]

        def sample(observe: Callable[..., Observation], names: list[str], start: int) -> dict[str, Any]:
            rows: dict[str, list[Any]] = {name: [] for name in names}
            for seed in range(start, start + 2 * chance.PAIRS, 2) if names else ():
                a, b = (
                    each.untouched | each.items() for each in (observe(seed=seed), observe(seed=seed + 1))
                )
                for name in names:
                    rows[name].append(chance.statistics(a.get(name), b.get(name), eager.get(name)))
            return {name: numpy.array(values) for name, values in rows.items()}

        self._eagers_rows |= sample(self._observe_eager, [n for n in names if n not in self._eagers_rows], 1)
        ours = sample(functools.partial(self._subject.observe, run), names, 1 + 2 * chance.PAIRS)
        faults = dict(suspects)
        for name in names:
            theirs = self._eagers_rows[name]
            varies = (theirs != theirs[0]).any()
            size = numpy.nan_to_num(theirs[:, 0], posinf=0).mean()
            rounding = size * self._floor(torch.as_tensor(eager.get(name, 0)))
            differs = functools.partial(chance.differ, theirs, ours[name], values=len(names))
            if not differs(rounding) or (varies and not differs(max(rounding, self._rounding_noise(name)))):
                del faults[name]
            elif varies:
                faults[name] = f"has another distribution than eager's, over {2 * chance.PAIRS} seeds"
        return faults

    def _rounding_noise(self, name: str) -> float:
        """The room that a typical element would have if the tensor weren't random."""
        eager, moved = self.eager.items().get(name), self._sensitivity.get(name)
        if eager is None or moved is None or not (eager.is_floating_point() or eager.is_complex()):
            return 0
        return allowance(moved.norm, leeway=_leeway(moved)) / math.sqrt(max(eager.numel(), 1))

    def _error(self, values: dict[str, Any], distances: dict[str, Distance]) -> float | None:
        """The largest error against float64, of the tensors in which eager has a correct digit."""
        known = [name for name in values if name in self._eagers and self._eagers[name].overall < 1]
        found = [distances[name] for name in known if values[name].is_floating_point()]
        if any(each.misplaced for each in found):
            return None
        largest = max((each.overall for each in found), default=None)
        # Of a random training step, only the optimizer's counters have a reference.
        return None if self.eager.random and not largest else largest


def _leeway(eagers: Distance) -> float:
    return LEEWAY if eagers.overall < 1 else LEEWAY_FOR_NOISE


def _within(ours: Distance, theirs: Distance, floor: float) -> bool:
    leeway = _leeway(theirs)
    overall, worst = (max(allowance(each, leeway=leeway), floor) for each in (theirs.overall, theirs.worst))
    return ours.overall <= overall and ours.worst <= 2 * worst  # the worst varies more than the mean


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{describe(value)} on {value.device}"
    return "missing" if value is None else repr(value)


def _equal(a: Any, b: Any) -> bool:
    if _describe(a) != _describe(b):
        return False
    bits = lambda x: x.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    return not isinstance(a, Tensor) or torch.equal(bits(a), bits(b))
