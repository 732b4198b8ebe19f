"""Finds two accesses to one byte that nothing orders, of which one is a store.

Nothing orders two programs. Two warps of a program are ordered only by a barrier between their accesses.
Stores of one and the same value don't race with each other.
"""

from dataclasses import dataclass, replace

import numpy as np

from fxfuse.backends.triton.interpreter.memory import union
from tests.support.ptx.errors import Race

WARP = 32


@dataclass(frozen=True)
class Access:
    """What one instruction touched, as runs of bytes. Each run is one warp's."""

    text: str
    is_store: bool
    starts: np.ndarray
    ends: np.ndarray
    warps: np.ndarray  # numbered through the whole grid
    barriers: np.ndarray  # how many its warp had passed
    changed: np.ndarray  # whether it stored other bytes than were there

    def only(self, runs):
        return replace(self, **{name: getattr(self, name)[runs] for name in _COLUMNS})


_COLUMNS = ("starts", "ends", "warps", "barriers", "changed")


def check(accesses, warps_in_program, space):
    """The accesses are in the order in which they were made."""
    if not (accesses := _contested(accesses)):
        return
    steps = np.repeat(np.arange(len(accesses)), [len(each.starts) for each in accesses])
    starts, ends, warps, barriers, changed = (
        np.concatenate([getattr(each, name) for each in accesses]) for name in _COLUMNS
    )
    stores = np.array([each.is_store for each in accesses])[steps]
    runs, cells = _cells(starts, ends)
    scopes = {
        "programs": (cells, warps[runs] // warps_in_program),
        "warps": (cells * (barriers.max() + 1) + barriers[runs], warps[runs]),
    }
    for who, (groups, owners) in scopes.items():
        if (pair := _conflict(groups, owners, stores[runs], changed[runs], steps[runs])) is not None:
            first, second = (accesses[steps[runs[at]]].text for at in pair)
            one, other = owners[list(pair)]
            raise Race(f"{who} {one} and {other} race in {space} memory: `{first}` and `{second}`")


def _contested(accesses):
    """The stores, and the runs of loads that meet one. Nothing, if each stored byte is touched only once."""
    stores = [each for each in accesses if each.is_store]
    if not stores:
        return []
    starts, ends = union((each.starts, each.ends) for each in stores)
    next_start = np.append(starts, np.iinfo(np.int64).max)
    meeting = lambda load: next_start[np.searchsorted(ends, load.starts, "right")] < load.ends
    kept = [each if each.is_store else each.only(meeting(each)) for each in accesses]
    touched = sum(int((each.ends - each.starts).sum()) for each in kept)
    return kept if touched > (ends - starts).sum() else []


def _cells(starts, ends):
    """Cut the runs wherever any begins or ends. Gives each piece's run, and a number for its place."""
    _, places = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    first, counts = places[: len(starts)], places[len(starts) :] - places[: len(starts)]
    runs = np.repeat(np.arange(len(starts)), counts)
    return runs, np.arange(len(runs)) + (first - (np.cumsum(counts) - counts))[runs]


def _conflict(groups, owners, stores, changed, steps):
    """The positions of a store and of another owner's access that it races with, within any one group."""
    order = np.argsort(groups, kind="stable")
    firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    least = lambda x: np.minimum.reduceat(x[order], firsts)
    most = lambda x: np.maximum.reduceat(x[order], firsts)
    never = np.iinfo(np.int64).max
    read_by_another = (least(owners) < most(owners)) & most(stores) & ~least(stores)
    several_store = least(np.where(stores, owners, never)) < most(np.where(stores, owners, -1))
    values_differ = least(np.where(stores, steps, never)) < most(np.where(changed, steps, -1))
    if not (racy := read_by_another | (several_store & values_differ)).any():
        return None
    members = np.flatnonzero(groups == groups[order[firsts[racy.argmax()]]])
    store = members[stores[members].argmax()]
    return store, members[(owners[members] != owners[store]).argmax()]
