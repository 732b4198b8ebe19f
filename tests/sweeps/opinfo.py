"""PyTorch's OpInfo database, through the backend and against eager.

    python -m tests.sweeps.opinfo JOURNAL [--dtypes float32 ...] [--match REGEX] [--ufuncs] [--slice N]

Each entry and dtype adds a line to the journal, and one that passed there is not run again. This is a
program of its own because importing the database changes torch's global settings.
"""

import argparse
import contextlib
import copy
import faulthandler
import json
import logging
import random
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
from tabulate import tabulate
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import fxfuse
from fxfuse.backends.triton import interpreter
from tests.support.agree import STRICT, watching
from tests.support.cpus import compiling_for

UFUNCS = (UnaryUfuncInfo, BinaryUfuncInfo)
SPECIAL = re.compile(r"special\.|i0$|.*gamma")
NOT_REAL = re.compile(r"complex|polar|cdouble|cfloat|chalf|imag|.*\.complex")
MOST_ELEMENTS = 20_000  # the interpreter is slow, and larger samples only repeat smaller ones


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def as_call(sample):
    return (sample.input, *sample.args), sample.kwargs


def permuted(x):
    """The same values, with the order of the dimensions in memory reversed."""
    if not isinstance(x, torch.Tensor):
        return x
    dims = list(range(x.ndim))[::-1]
    return x.detach().permute(dims).contiguous().permute(dims).requires_grad_(x.requires_grad)


def in_place(op):
    """The entry's in-place form, on a copy that the function makes and returns."""
    op = copy.copy(op)
    variant = op.inplace_variant
    op.op = lambda x, *args, **kwargs: variant(x.clone(), *args, **kwargs)
    return op


def choose_samples(op, dtype, count, rng):
    """Some samples, with gaps or permuted in turn, and for elementwise ops some with special values."""

    def usable(samples, limit):
        small = [
            s
            for s in islice(samples, limit)
            if all(t.numel() <= MOST_ELEMENTS for t in tensors_in(as_call(s)))
        ]
        rng.shuffle(small)
        return sorted(
            small, key=lambda s: not all(t.numel() for t in tensors_in(as_call(s))) and rng.random() < 0.8
        )

    def is_wild(sample):
        return any(not (t.double().abs() < 100).all() for t in tensors_in(as_call(sample)))

    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    samples = usable(op.sample_inputs("cpu", dtype, requires_grad=grad), 200)[:count]
    strided = lambda s: all(t.layout == torch.strided for t in tensors_in(as_call(s)))
    samples = (samples * 3)[: max(len(samples), 3)]
    samples[1::3] = [s.noncontiguous() if strided(s) else s for s in samples[1::3]]
    samples[2::3] = [s.transform(permuted) if strided(s) else s for s in samples[2::3]]
    if isinstance(op, UFUNCS):
        references = usable(op.reference_inputs("cpu", dtype), 200)
        wild = sorted(filter(is_wild, references), key=lambda s: -s.input.numel())
        samples += references[:count] + wild[:2] + [s for s in wild[2:] if not s.input.isfinite().all()][:2]
    return [as_call(sample) for sample in samples]


def program(op, calls):
    """One function of all the calls' tensors. Compiling them together is several times quicker."""
    leaves, spec = pytree.tree_flatten(calls)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    function, constants = op.op, [None if i in places else leaf for i, leaf in enumerate(leaves)]

    def run(*tensors):
        filled = list(constants)
        for place, tensor in zip(places, tensors):
            filled[place] = tensor
        return [function(*args, **kwargs) for args, kwargs in pytree.tree_unflatten(filled, spec)]

    return run, [leaves[place] for place in places]


def copy_of(tensor, wide):
    if wide and tensor.is_floating_point():
        made = tensor.detach().to(torch.float64, copy=True)
    elif tensor.layout != torch.strided:
        made = tensor.detach().clone()
    else:
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        made = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone(), *geometry)
    return made.requires_grad_(tensor.requires_grad)


def observe(function, tensors, wide=False):
    """All that a caller sees: results, arguments and gradients."""
    inputs = [copy_of(tensor, wide) for tensor in tensors]
    torch.manual_seed(0)
    outputs = pytree.tree_leaves(function(*inputs))
    roots = [t for t in tensors_in(outputs) if t.requires_grad and t.layout == torch.strided]
    leaves, gradients = [t for t in inputs if t.requires_grad], []
    if roots and leaves:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(t.shape, generator=generator).bfloat16().to(t.dtype) for t in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True, materialize_grads=True)
    return {"output": outputs, "argument": inputs, "gradient": gradients}


def compare(op, got, want, wide):
    for kind in want:
        assert len(got[kind]) == len(want[kind]), f"the number of {kind}s differs"
        for i, (a, b) in enumerate(zip(got[kind], want[kind])):
            if isinstance(b, torch.Tensor) and b.layout == torch.strided and kind == "output":
                layout = lambda t: (
                    t.dtype,
                    t.shape,
                    [s for s, n in zip(t.stride(), t.shape) if n > 1 and t.numel()],
                )
                assert layout(a) == layout(b), f"output {i} is {layout(a)}, not {layout(b)}"
                assert a.requires_grad == b.requires_grad, f"output {i} differs in requires_grad"
            if getattr(op, "has_nondeterministic_output", "empty" in op.name):  # torch 2.11 has no such flag
                continue
            if not isinstance(b, torch.Tensor | float | complex):
                assert a == b, f"{kind} {i} is {a}, not {b}"
                continue
            try:
                torch.testing.assert_close(a, b, equal_nan=True, msg=lambda text: f"{kind} {i}: {text}")  # noqa: B023
            except AssertionError:
                if not (torch.is_tensor(b) and b.is_floating_point() and is_as_accurate(a, b, wide(kind, i))):
                    raise


def is_as_accurate(got, eager, exact):
    """Sums may be taken in another order, with at most twice eager's error against float64."""
    if exact is None or not torch.equal(got.isfinite(), finite := eager.isfinite()):
        return False
    error = lambda t: (t.double() - exact)[finite].abs().max()
    same_elsewhere = torch.equal(got[~finite].nan_to_num(), eager[~finite].nan_to_num())
    return same_elsewhere and bool(error(got) <= 2 * error(eager))


def describe(error):
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "/fxfuse/" in f.filename]
    where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}: {' '.join(str(error).split())[:400]}"


def failure(op, calls, **compiler):
    """How the compiled calls differ from eager, if they do."""
    function, tensors = program(op, calls)

    def wide(kind, i):
        try:
            return observe(function, tensors, wide=True)[kind][i]
        except RuntimeError:
            return None

    want = observe(function, tensors)
    torch.compiler.reset()
    try:
        compare(op, observe(torch.compile(function, dynamic=False, **compiler), tensors), want, wide)
    except Exception as error:
        return describe(error)
    return None


def runs_in_eager(op, call):
    try:
        observe(*program(op, [call]))
    except Exception:
        return False
    return True


def plan(op, calls):
    """Whether a GPU would run these calls' forward as generated kernels."""
    function, tensors = program(op, calls)
    report = fxfuse.explain(function, [t.detach() for t in tensors], options={"fusion_threshold": 1})
    if report.eager_calls:
        return "partly" if report.kernels else "eager"
    return "fused" if report.kernels else "no launch"


def undefined_in_eager(op, call):
    """This kernel assumes a contiguous last dimension. Without one, eager returns uninitialised memory."""
    return op.name.endswith("flash_attention_for_cpu") and any(t.stride(-1) != 1 for t in tensors_in(call))


def check(op, dtype, count, seed, native):
    torch.manual_seed(seed)
    calls = choose_samples(op, dtype, count, random.Random(f"{seed} {op.full_name} {dtype}"))
    calls = [call for call in calls if not undefined_in_eager(op, call) and runs_in_eager(op, call)]
    record = {"samples": len(calls), "failed": [], "excluded": []}
    if not calls:
        return record
    with interpreter.recording() as launches, watching() as built:
        if together := failure(op, calls, backend="fxfuse", options=STRICT):
            for call in calls:
                if ours := failure(op, [call], backend="fxfuse", options=STRICT):
                    theirs = failure(op, [call], backend="aot_eager")
                    brief = pytree.tree_map_only(
                        torch.Tensor,
                        lambda t: (
                            f"{t.dtype}{list(t.shape)}{t.stride() if t.layout == torch.strided else ''}"
                        ),
                        call,
                    )
                    record["excluded" if theirs else "failed"].append(
                        f"{brief}: {f'aot_eager: {theirs}' if theirs else ours}"
                    )
            if not (record["failed"] or record["excluded"] or failure(op, calls, backend="aot_eager")):
                record["failed"].append(f"only when compiled together: {together}")
    record["launches"] = len(built.kernels if native else launches)
    if not built.plans:
        record["plan"] = "no graph"  # Dynamo gave the backend nothing, so nothing was tested
    elif not (record["failed"] or record["excluded"] or native):
        largest = max(calls[:count], key=lambda call: min((t.numel() for t in tensors_in(call)), default=0))
        try:
            record["plan"] = plan(op, [largest])
        except Exception as error:
            record["failed"].append(f"explain: {describe(error)}")
    return record


def family(op):
    if isinstance(op, UFUNCS) and (SPECIAL.match(op.full_name) or NOT_REAL.fullmatch(op.full_name)):
        return "special or complex"
    return (
        "unary, binary"
        if isinstance(op, UFUNCS)
        else "reduction"
        if isinstance(op, ReductionOpInfo)
        else "other"
    )


def summary(records):
    rows = {}
    for record in records:
        row = rows.setdefault((record["dtype"], record["family"]), Counter())
        row.update(["entries", record.get("plan", "no plan")], samples=record["samples"])
        row.update(failed=bool(record["failed"]), excluded=bool(record["excluded"]))
    columns = [
        "entries",
        "samples",
        "failed",
        "excluded",
        "fused",
        "partly",
        "eager",
        "no launch",
        "no graph",
    ]
    table = [[*key, *(row[column] for column in columns)] for key, row in sorted(rows.items())]
    return tabulate(table, ["dtype", "family", *columns], "github")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("journal", type=Path)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64", "bool"])
    parser.add_argument("--match", default="", help="only entries whose names match")
    parser.add_argument("--ufuncs", action="store_true", help="only unary and binary entries")
    parser.add_argument("--in-place", action="store_true", help="the entries' in-place forms")
    parser.add_argument("--native", action="store_true", help="as machine code, and not in the interpreter")
    parser.add_argument("--slice", type=int, help="only this many, chosen by the seed")
    parser.add_argument("--samples", type=int, default=3, help="of each kind, for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    faulthandler.enable()
    # Dynamo can't trace this wrapper of random ops, and each run here is seeded anyway.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    options.journal.touch()
    records = {(r["op"], r["dtype"]): r for r in map(json.loads, options.journal.read_text().splitlines())}
    jobs = [
        (in_place(op) if options.in_place else op, name)
        for name in options.dtypes
        for op in database.op_db
        if op.supports_dtype(getattr(torch, name), "cpu")
        and re.search(options.match, op.full_name)
        and (isinstance(op, UFUNCS) or not options.ufuncs)
        and (op.inplace_variant or not options.in_place)
    ]
    jobs = random.Random(options.seed).sample(jobs, options.slice) if options.slice else jobs
    keys = [(op.full_name, name) for op, name in jobs]
    pending = [(key, op) for key, (op, _) in zip(keys, jobs) if key not in records or records[key]["failed"]]
    deadline = time.monotonic() + options.seconds
    for key, op in sorted(pending, key=lambda job: job[0] in records):  # new ones before old failures
        if time.monotonic() > deadline:
            break
        with compiling_for() if options.native else contextlib.nullcontext():
            found = check(op, getattr(torch, key[1]), options.samples, options.seed, options.native)
        records[key] = {"op": key[0], "dtype": key[1], "family": family(op), **found}
        with options.journal.open("a") as journal:
            print(json.dumps(records[key]), file=journal)
        for message in found["failed"][:1]:
            print("FAILED", *key, message, flush=True)
    done = [records[key] for key in keys if key in records]
    print(summary(done), f"\n{len(keys) - len(done)} left to run")
    return len(done) < len(keys) or any(record["failed"] for record in done)


if __name__ == "__main__":
    sys.exit(main())
