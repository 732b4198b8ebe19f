"""Calls that eager rejects, made from PyTorch's OpInfo database. The compiled function must raise too.

    python -m tests.sweeps.errors [--match REGEX] [--slice N] [--in-place]

They are each entry's error inputs, its samples in the dtypes that it doesn't support, and samples with one
operand in another dtype or size. Conversely, no trial may reject a call that eager made for a valid sample.
"""

import argparse
import faulthandler
import json
import logging
import random
import re
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fxfuse.frontend.decompositions.table import DECOMPOSITIONS
from fxfuse.ir.dtypes import DTYPES
from fxfuse.lower.choice import ELEMENTWISE, LOWERINGS
from fxfuse.lower.trial import CPU, traced_error
from tests.sweeps.opinfo import MOST_ELEMENTS, as_call, in_place, observe, program, tensors_in

OPTIONS = {"interpret": True, "fusion_threshold": 1}
FUSED = {*ELEMENTWISE, *LOWERINGS, *DECOMPOSITIONS}
ALL_DTYPES = sorted(DTYPES, key=str)
# Errors in torch's own gradient formulas, which it leaves out of a trace. The second only on torch 2.11.
UNTRACED = re.compile(r"linalg.eig: linalg_eig_backward|addcdiv: result type Float can't be cast")
OTHER_DTYPES = torch.float64, torch.bfloat16, torch.int32, torch.bool


class Trying(TorchDispatchMode):
    """Tries in miniature each call of a fused op that succeeds."""

    def __init__(self):
        super().__init__()
        self.tried, self.wrong = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        plain = lambda x: x.numel() and x.layout == torch.strided and x.dtype in DTYPES
        if op in FUSED and all(map(plain, tensors_in((args, kwargs, result)))):
            self.tried += 1
            if error := traced_error(op, args, kwargs or {}, CPU):
                self.wrong.append(f"{op}{brief((args, kwargs))} is valid, but its trial says: {error}")
        return result


def brief(call):
    return pytree.tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", call)


def samples(op, dtype, count, rng):
    """Some of those with elements. For a dtype that it doesn't support, the entry may fail to make any."""
    try:
        grad = op.supports_autograd and dtype.is_floating_point
        calls = list(map(as_call, islice(op.sample_inputs("cpu", dtype, requires_grad=grad), 30)))
    except Exception:
        return []
    usable = lambda t: t.layout == torch.strided and 0 < t.numel() <= MOST_ELEMENTS
    calls = [call for call in calls if all(map(usable, tensors_in(call)))]
    return rng.sample(calls, min(count, len(calls)))


def with_one_changed(call, change):
    leaves, spec = pytree.tree_flatten(call)
    places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    for at in places[:4] if len(places) > 1 else ():
        yield pytree.tree_unflatten([*leaves[:at], change(leaves[at].detach()), *leaves[at + 1 :]], spec)


def doubled(x, dim):
    return torch.cat([torch.atleast_1d(x)] * 2, dim)


def suspects(op, count, rng, alters):
    """Calls that eager may reject, each with its kind."""
    for each in op.error_inputs("cpu") if op.error_inputs_func else ():
        yield "error inputs", as_call(each.sample_input)
    for dtype in ALL_DTYPES:
        for call in samples(op, dtype, count, rng):
            yield "dtypes", call
    for call in samples(op, torch.float32, count, rng) if alters else ():
        for dtype in OTHER_DTYPES:
            for changed in with_one_changed(call, partial(torch.Tensor.to, dtype=dtype)):
                yield "mixed dtypes", changed
        for dim in (0, -1):
            for changed in with_one_changed(call, partial(doubled, dim=dim)):
                yield "sizes", changed


def error_of(function, tensors):
    try:
        observe(function, tensors)
    except Exception as error:
        return error
    return None


def passes_tracing(function, tensors):
    """Dynamo raises for the others, or leaves them to eager, whatever the backend. Compiling takes longer."""
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
            function(*map(mode.from_tensor, tensors))
    except Exception:
        return False
    return True


def check(op, count, seed):
    torch.manual_seed(seed)
    rng, counts, failed = random.Random(f"{seed} {op.full_name}"), Counter(), []
    with Trying() as trying:
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            for call in samples(op, dtype, 4 * count, rng) if op.supports_dtype(dtype, "cpu") else ():
                error_of(*program(op, [call]))
    counts["valid calls tried"] = trying.tried
    # Other ops are eager's own calls anyway. Some, such as attention, overrun operands that don't match.
    alters = trying.tried > 0 and "attention" not in op.name
    for kind, call in suspects(op, count, rng, alters):
        function, tensors = program(op, [call])
        if (want := error_of(function, tensors)) is None or UNTRACED.match(f"{op.full_name}: {want}"):
            continue
        counts[f"{kind}: rejected"] += 1
        if kind == "error inputs" or passes_tracing(function, tensors):
            counts[f"{kind}: compiled"] += 1
            torch.compiler.reset()
            compiled = torch.compile(function, backend="fxfuse", options=OPTIONS, dynamic=False)
            if (got := error_of(compiled, tensors)) is None:
                failed.append(f"{brief(call)} gives a result, where eager says: {str(want)[:200]!r}")
            elif type(got) is type(want):
                counts[f"{kind}: eager's type of error"] += 1
    return counts, failed + trying.wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only entries whose names match")
    parser.add_argument("--in-place", action="store_true", help="the entries' in-place forms")
    parser.add_argument("--slice", type=int, help="only this many, chosen by the seed")
    parser.add_argument("--samples", type=int, default=2, help="for each entry and dtype")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    faulthandler.enable()
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # Dynamo can't trace it

    entries = [op for op in database.op_db if re.search(options.match, op.full_name)]
    entries = [in_place(op) for op in entries if op.inplace_variant] if options.in_place else entries
    entries = random.Random(options.seed).sample(entries, options.slice) if options.slice else entries
    totals = Counter(entries=len(entries), failed=0)
    for op in entries:
        print(op.full_name, file=sys.stderr)  # in case eager crashes
        counts, failed = check(op, options.samples, options.seed)
        totals.update(counts, failed=len(failed))
        for message in failed:
            print("FAILED", op.full_name, message, flush=True)
    print(json.dumps(totals, sort_keys=True))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
