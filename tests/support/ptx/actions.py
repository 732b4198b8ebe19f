"""What each instruction does to a batch of threads.

Each decoder checks an instruction's form, and gives its action: a function of the threads and the mask of the
active ones. That returns a value and a mask of undefined bits for each of the instruction's targets.
"""

import numpy as np

from tests.support.ptx.errors import AssertFailed, Fault, UnknownInstruction
from tests.support.ptx.operations import operation
from tests.support.ptx.races import WARP
from tests.support.ptx.registers import ADDRESS, WORD, all_bits, dtype_of, mask_dtype, reinterpreted

JUMPS = ("bra", "ret", "exit")
COLLECTIVE = ("bar", "barrier", "shfl", "redux", "ldmatrix", "stmatrix")
_SHARED = ("shared", "shared::cta")
_HINTS = (
    "nc", "ca", "cg", "cs", "wb", "wt", "volatile", "v2", "v4", "L1::evict_first", "L1::evict_last",
    "L2::cache_hint", "L2::128B",
)  # fmt: skip


def action_of(i):
    if i.opcode in ("ld", "st") and any(each.startswith("param") for each in i.modifiers):
        return _compute(i)
    return _ACTIONS.get(i.opcode, _compute)(i)


def _compute(i):
    found = operation(i)
    operands = [(name, dtype_of(type)) for name, type in zip(i.sources, found.sources)]
    as_tuple = lambda x: x if isinstance(x, tuple) else (x,)

    def action(threads, active):
        registers = threads.registers
        values = [registers.read(*each) for each in operands]
        results = as_tuple(found.compute(*values))
        masks = [registers.undefined(*each) for each in operands]
        if all(mask is None for mask in masks):
            return [(result, None) for result in results]
        masks = [np.zeros(1, mask_dtype(x.dtype)) if mask is None else mask for x, mask in zip(values, masks)]
        if found.spread:
            spread = as_tuple(found.spread(values, masks))
            return [(x, reinterpreted(mask, mask_dtype(x.dtype))) for x, mask in zip(results, spread)]
        spoiled = np.any(np.broadcast_arrays(*(mask != 0 for mask in masks)), axis=0)
        return [(result, all_bits(spoiled, result.dtype)) for result in results]

    return action


def _is_shared(i):
    return any(each in _SHARED for each in i.modifiers)


def _load(i):
    i.allow("global", "local", *_SHARED, *_HINTS)
    dtype = dtype_of(i.types[0])

    def action(threads, active):
        nbytes = dtype.itemsize * len(i.targets)
        memory, request = threads.request(i, *i.sources[:2], nbytes, active, _is_shared(i))
        return [(threads.scattered(column, active), None) for column in memory.load(request).view(dtype).T]

    return action


def _store(i):
    i.allow("global", "local", *_SHARED, *_HINTS)
    dtype = dtype_of(i.types[0])
    values = i.sources[2 : -1 if "L2::cache_hint" in i.modifiers else None]

    def action(threads, active):
        nbytes = dtype.itemsize * len(values)
        memory, request = threads.request(i, *i.sources[:2], nbytes, active, _is_shared(i))
        memory.store(request, threads.words(values, dtype, active))

    return action


def _atomic(i):
    """Only Inductor's kernels have these, and they run here only to have their sectors counted."""
    i.allow("global", "gpu", "relaxed", "add", "v2", "v4", "noftz")
    if i.types[0] not in ("f32", "bf16"):
        raise UnknownInstruction(i.text)

    def action(threads, active):
        terms = threads.words(i.sources[2:], dtype_of(i.types[0]), active)
        memory, request = threads.request(i, *i.sources[:2], terms[0].nbytes, active, False)
        memory.add(request, terms, i.types[0])
        return [(np.zeros(1, WORD), all_bits(np.ones(1, bool), WORD))] * len(i.targets)  # the old values

    return action


def _cache_policy(i):
    return lambda threads, active: [(np.zeros(1, ADDRESS), None)]


def _copy(i):
    """An asynchronous copy to shared memory is made at once, so a missing wait doesn't show."""
    i.allow("async", "commit_group", "wait_group", "global", *_SHARED, *_HINTS)

    def action(threads, active):
        target, target_offset, source, source_offset, size, *rest = i.sources
        nbytes, everyone = int(size, 0), np.ones(threads.count, bool)
        lengths = threads.each(threads.registers.read(rest[0] if rest else size, WORD))
        rows = np.zeros((threads.count, nbytes), np.uint8)
        if (reading := (everyone if active is None else active) & (lengths > 0)).any():
            memory, request = threads.request(i, source, source_offset, nbytes, reading, False)
            rows[reading] = memory.load(request) * (np.arange(nbytes) < lengths[reading, None])
        memory, request = threads.request(i, target, target_offset, nbytes, active, True)
        memory.store(request, rows if active is None else rows[active])

    return action if "global" in i.modifiers else lambda threads, active: None


def _matrices(i):
    """8 by 8 matrices of 16-bit elements. Eight lanes address the rows of each, and a lane holds a pair."""
    i.allow("sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", *_SHARED)
    count = len(i.targets or i.sources[2:])
    oriented = lambda x: np.ascontiguousarray(x.swapaxes(2, 3) if "trans" in i.modifiers else x)

    def action(threads, active):
        addressing = threads.symbols["%laneid"] < 8 * count
        addressing = addressing if active is None else addressing & active
        memory, request = threads.request(i, *i.sources[:2], 16, addressing, True)
        if i.opcode == "stmatrix":
            pairs = threads.words(i.sources[2:], WORD, active).reshape(-1, WARP, count).swapaxes(1, 2)
            matrices = np.ascontiguousarray(pairs).view(np.uint16).reshape(-1, count, 8, 8)
            return memory.store(request, oriented(matrices).reshape(-1, 8))
        matrices = oriented(memory.load(request).view(np.uint16).reshape(-1, count, 8, 8))
        pairs = matrices.view(WORD).reshape(-1, count, WARP)
        return [(threads.scattered(pairs[:, n].ravel(), active), None) for n in range(count)]

    return action


def _require_value(i, threads, operand, value, active):
    """Only the forms in which a whole warp takes part as one group are known."""
    if (threads.each(threads.registers.read_defined(operand, WORD, active), active) != value).any():
        raise UnknownInstruction(i.text)


def _shuffle(i):
    i.allow("sync", "bfly", "idx", "up")
    if len(i.targets) > 1:
        raise UnknownInstruction(i.text)

    def action(threads, active):
        _require_value(i, threads, i.sources[2], 0 if "up" in i.modifiers else WARP - 1, active)
        _require_value(i, threads, i.sources[3], 2**WARP - 1, active)
        registers, own = threads.registers, np.arange(threads.count)
        lane = registers.read_defined(i.sources[1], WORD, active) % WARP
        source = own ^ lane if "bfly" in i.modifiers else own & -WARP | lane
        if "up" in i.modifiers:  # a thread with none so far below it in the warp keeps its own value
            source = np.where(own % WARP >= lane, own - lane, own)
        value, mask = registers.read(i.sources[0], WORD), registers.undefined(i.sources[0], WORD)
        return [tuple(x if x is None else threads.each(x).take(source) for x in (value, mask))]

    return action


_WARP_REDUCTIONS = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}  # fmt: skip


def _reduce_warp(i):
    i.allow("sync", *_WARP_REDUCTIONS)
    dtype = dtype_of(i.types[0])
    if dtype.kind == "f":
        raise UnknownInstruction(i.text)

    def action(threads, active):
        registers, lanes = threads.registers, np.arange(WARP, dtype=WORD)
        members = threads.each(registers.read_defined(i.sources[1], WORD, active))[:, None] >> lanes & 1 != 0

        def across(function, x):
            """For each thread, over the lanes that its mask names."""
            of_warp = threads.each(x).reshape(-1, WARP).repeat(WARP, 0)
            limits = np.iinfo(x.dtype)
            starts = {np.minimum: limits.max, np.maximum: limits.min, np.bitwise_and: ~x.dtype.type(0)}
            return function.reduce(of_warp, 1, x.dtype, initial=starts.get(function, 0), where=members)

        value, mask = (
            registers.read(i.sources[0], dtype),
            registers.undefined(i.sources[0], dtype),
        )
        mask = mask if mask is None else all_bits(across(np.bitwise_or, mask) != 0, dtype)
        return [(across(_WARP_REDUCTIONS[i.modifiers[1]], value), mask)]

    return action


def _barrier(i):
    i.allow("sync", "warp", "aligned", "cta")
    if "warp" in i.modifiers:
        return lambda threads, active: None
    if len(i.sources) > 1:  # one for only some of the threads
        raise UnknownInstruction(i.text)

    def action(threads, active):
        threads.barriers = threads.barriers + (1 if active is None else active)

    return action


def _call(i):
    i.allow("uni")
    name, *parameters = i.sources

    def action(threads, active):
        registers = threads.registers
        if name == "__assertfail":
            address = threads.each(registers.read(parameters[0], ADDRESS), active)[0]
            (message,) = (table for table in threads.kernel.tables.values() if table.ctypes.data == address)
            raise AssertFailed(message.tobytes().rstrip(b"\0").decode())
        if (function := threads.kernel.module.functions.get(name)) is None:
            raise UnknownInstruction(i.text)
        passed = lambda frame, name: (frame.values[name], frame.masks.get(name))
        callee = threads.call(function, [passed(registers, each) for each in parameters], active)
        return [passed(callee, function.result) for _ in i.targets]

    return action


def _trap(i):
    def action(threads, active):
        raise Fault("a trap")

    return action


_ACTIONS = {
    "ld": _load, "st": _store, "cp": _copy, "ldmatrix": _matrices, "stmatrix": _matrices, "shfl": _shuffle,
    "redux": _reduce_warp, "bar": _barrier, "barrier": _barrier, "call": _call, "trap": _trap,
    "atom": _atomic, "createpolicy": _cache_policy,
    **dict.fromkeys(JUMPS, lambda i: i.allow("uni")),
}  # fmt: skip
