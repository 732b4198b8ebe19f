"""Finds what got worse since an earlier comparison of the same program."""

from collections.abc import Iterator

from fxfuse.tools.compare.result import EAGER, Arm, Comparison, Sweep
from fxfuse.tools.compare.statistics import median
from fxfuse.tools.compare.tables import duration

# Two runs are not interleaved, so their intervals miss the drift between them.
DRIFT = 1.1
# The machine's load slows eager too, and is allowed for up to this. Beyond it, the program got slower.
MOST_LOAD = 2


def regressions(old: Comparison, new: Comparison) -> list[str]:
    """One line for each. Raises ValueError if the two are not of the same program and machine."""
    for name in ("inputs", "backward", "hardware"):
        if (before := getattr(old.setup, name)) != (now := getattr(new.setup, name)):
            difference = f"it has {name} {before!r}, and this run {now!r}"
            raise ValueError(f"the baseline can't be compared: {difference}")
    shared = [label for label in new if label in old]
    if shared in ([], [EAGER]) and len(new.arms) > 1:
        raise ValueError(f"the baseline has none of this run's arms: it has {', '.join(old)}")
    load = 1.0
    if EAGER in old and old[EAGER].samples:
        load = min(max(median(new[EAGER].samples).value / median(old[EAGER].samples).value, 1), MOST_LOAD)
    return [f"{label} {what}" for label in shared for what in _worse(old[label], new[label], load)]


def sweep_regressions(old: Sweep, new: Sweep) -> list[str]:
    """Those at each value that both have."""
    before, now = old.labelled(), new.labelled()
    if not (shared := [label for label in now if label in before]):
        raise ValueError(f"the baseline has none of this run's values: it has {', '.join(before)}")
    return [f"at {label}, {line}" for label in shared for line in regressions(before[label], now[label])]


def _worse(old: Arm, new: Arm, load: float) -> Iterator[str]:
    if not old.correct:
        return
    if not new.correct:
        yield "was correct, and now is not"
        return
    timings = [("wall", old.samples, new.samples, load)]
    if old.profile and new.profile:
        timings.append(("GPU", old.profile.samples, new.profile.samples, 1))
    for clock, before, now, allowance in timings:
        if before and median(now).low > median(before).high * allowance * DRIFT:
            was, became = (duration(median(samples).value) for samples in (before, now))
            yield f"takes {became} of {clock} time, up from {was}"
    if old.plan and new.plan and old.plan.device == new.plan.device:
        for name in ("launches", "bytes_moved"):
            if (now := getattr(new.plan, name)) > (before := getattr(old.plan, name)):
                yield f"plans {now:,} {name.replace('_', ' ')}, up from {before:,}"
