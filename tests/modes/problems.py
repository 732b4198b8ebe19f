"""Random calls of the five functions, each with its answer in plain torch."""

import functools
import math
import random
from dataclasses import dataclass
from string import ascii_letters

import torch

from fxfuse import modes

KINDS = ["contract", "reduce", "permute", "elementwise_binary", "elementwise_trinary"]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int32, torch.int8, torch.bool, torch.complex64]
COMBINE = {"add": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}
REDUCE = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
SPELLINGS = [
    lambda term: term,
    lambda term: tuple(map(ord, term)),
    lambda term: [f"axis {letter}" for letter in term],
]


def strided(rng, shape, dtype, device):
    """Small values in a random layout: permuted, with gaps, offset, and now and then expanded."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        if rng.random() > 0.04:
            step *= rng.choice([1] * 9 + [2])
            strides[dim], step = step, step * max(shape[dim], 1)
    offset = rng.choice([0, 0, 1])
    if dtype.is_floating_point or dtype.is_complex:
        storage = (torch.rand(step + offset) + 0.5) * (torch.randint(2, [step + offset]) * 2 - 1)
        storage = storage * torch.randn(step + offset, dtype=dtype).sgn() if dtype.is_complex else storage
    else:
        storage = torch.randint(
            0 if dtype == torch.bool else -3, 2 if dtype == torch.bool else 4, [step + offset]
        )
    return storage.to(dtype).to(device).as_strided(shape, strides, offset)


def spread(x, term, out):
    """`x` with its diagonals taken and its modes in the order `out`, of size 1 where it lacks one."""
    own = "".join(letter for letter in out if letter in term)
    return torch.einsum(f"{term}->{own}", x)[tuple(slice(None) if m in term else None for m in out)]


@dataclass
class Problem:
    kind: str
    terms: list  # of every tensor, the addend last
    out: str
    ops: list
    keywords: dict
    tensors: list
    adds: bool
    spell: object

    def __repr__(self):
        tensors = [(tuple(x.shape), x.stride(), x.dtype) for x in self.tensors]
        return f"{self.kind} {','.join(self.terms)}->{self.out} {self.ops} {self.keywords} {tensors}"

    def call(self, *tensors, **more):
        if self.kind == "permute":
            return modes.permute(
                *tensors, [self.terms[0].index(m) for m in self.out], **self.keywords, **more
            )
        pairs = [(x, self.spell(term)) for x, term in zip(tensors, self.terms)]
        if self.adds:
            more["c"], more["c_modes"] = pairs.pop()
        arguments = [each for pair in pairs for each in pair]
        return getattr(modes, self.kind)(*arguments, self.spell(self.out), *self.ops, **self.keywords, **more)

    @property
    def dtype(self):
        blanks = [torch.ones([1] * bool(x.ndim), dtype=x.dtype) for x in self.tensors]
        # torch promotes the scalars among themselves, and the rest among themselves, and then the two.
        groups = [[x for x in blanks if x.ndim == ndim] for ndim in (0, 1)]
        promoted = functools.reduce(torch.mul, [functools.reduce(torch.mul, each) for each in groups if each])
        return self.keywords.get("out_dtype", promoted.dtype)

    def answer(self, tensors):
        """In whatever dtype the tensors have."""
        alpha, beta, gamma = (self.keywords.get(name, 1) for name in ("alpha", "beta", "gamma"))
        if self.kind.startswith("elementwise"):
            first, *rest = (
                spread(x, t, self.out) * f for x, t, f in zip(tensors, self.terms, (alpha, beta, gamma))
            )
            return functools.reduce(lambda x, step: COMBINE[step[0]](x, step[1]), zip(self.ops, rest), first)
        if self.kind == "contract":
            result = torch.einsum(f"{self.terms[0]},{self.terms[1]}->{self.out}", *tensors[:2])
        else:
            gone = "".join(m for m in dict.fromkeys(self.terms[0]) if m not in self.out)
            result = spread(tensors[0], self.terms[0], self.out + gone)
            result = REDUCE[self.ops[0]](result.flatten(len(self.out)), -1) if gone else result
        return result * alpha + (spread(tensors[-1], self.terms[-1], self.out) * beta if self.adds else 0)


def problem(kind, seed, device="cpu", dtypes=DTYPES, empty=True):
    rng = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    letters = rng.sample(ascii_letters, rng.choice([1, 2, 3, 3, 4, 4, 5, 6, 8, 8]))
    sizes = [1, 2, 2, 3] if len(letters) > 5 else [1, 2, 3, 4, 5] if len(letters) > 3 else [1, 2, 3, 9, 33]
    extents = {letter: rng.choice(sizes) for letter in letters}
    dtype = rng.choice(dtypes)
    ordered = ["min", "max"] * (not dtype.is_complex)
    count = {"contract": 2, "elementwise_binary": 2, "elementwise_trinary": 3}.get(kind, 1)
    ops = [rng.choice(["add", "mul", *ordered]) for _ in range(count - 1) if kind != "contract"]
    ops = [rng.choice(["sum", "prod", *ordered])] if kind == "reduce" else ops
    if ops == ["prod"]:  # a long product leaves the range of half precision
        extents = {
            letter: min(size, 2 if len(letters) < 5 else 1 + (at < 4))
            for at, (letter, size) in enumerate(extents.items())
        }
    if empty and rng.random() < 0.08 and not (kind == "reduce" and ops[0] in ordered):
        extents[letters[0]] = 0

    def some(pool, share):
        return "".join(m for m in rng.sample(list(pool), len(pool)) if rng.random() < share)

    terms = [some(letters, 0.75 if count > 1 else 0.95) for _ in range(count)]
    if kind != "permute":
        terms = [t + some(t, 0.4)[: 8 - len(t)][:2] if rng.random() < 0.2 else t for t in terms]
    out = some(dict.fromkeys("".join(terms)), 0.55 if kind in ("contract", "reduce") else 1)
    adds = kind in ("contract", "reduce") and rng.random() < 0.35
    terms += [some(out, 0.8)] * adds
    mixes = dtype in FLOATS and rng.random() < 0.3
    types = [dtype] + [rng.choice([*FLOATS, torch.int32]) if mixes else dtype for _ in terms[1:]]
    tensors = [strided(rng, [extents[m] for m in t], each, device) for t, each in zip(terms, types)]
    factors = [2, -1, 3, 0] + [0.3, -1.5] * (dtype in FLOATS) + [1j] * dtype.is_complex
    names = ["alpha", "beta", "gamma"][: len(terms) - (kind == "contract")]
    keywords = {n: rng.choice(factors) for n in names if dtype != torch.bool and rng.random() < 0.4}
    if not dtype.is_complex and rng.random() < 0.2:
        keywords["out_dtype"] = rng.choice(FLOATS)
    if dtype in FLOATS and rng.random() < 0.1:
        keywords["compute_dtype"] = torch.float64
    return Problem(kind, terms, out, ops, keywords, tensors, adds, rng.choice(SPELLINGS))


def check(case, function):
    """Values and gradients against float64, to within the roundings that the dtypes allow."""
    inexact = lambda dtype: dtype.is_floating_point or dtype.is_complex
    tensors = [x.detach().requires_grad_(inexact(x.dtype)) for x in case.tensors]
    got = function(*tensors)
    complex_ = case.dtype.is_complex
    wide = torch.complex128 if complex_ else torch.float64 if inexact(case.dtype) else torch.int64
    # A scalar that doesn't count in the promotion is rounded to the dtype that is computed in.
    compute = case.keywords.get("compute_dtype") or torch.promote_types(case.dtype, torch.float32)
    references = [x.detach().cpu().to(wide).requires_grad_(x.requires_grad) for x in tensors]
    want = case.answer(references)
    assert (got.dtype, got.shape) == (case.dtype, want.shape), case
    assert got.stride() == torch.empty(want.shape).stride(), case
    shared = [x for x in tensors if x.untyped_storage().data_ptr() == got.untyped_storage().data_ptr()]
    assert not (shared and got.numel()), case
    if not inexact(case.dtype):
        assert torch.equal(got.cpu(), want.to(case.dtype)), case
        return
    work = math.prod({m: n for t, x in zip(case.terms, tensors) for m, n in zip(t, x.shape)}.values())

    def close(a, b, dtype):
        """One rounding to `dtype`, after arithmetic in `compute` on terms of about 1."""
        noise = torch.finfo(compute).eps * 32 * (work / b.numel() + b.abs().max().item()) if b.numel() else 0
        rtol = max(torch.finfo(dtype).eps, torch.finfo(compute).eps)
        torch.testing.assert_close(
            a.cpu().to(wide), b, rtol=rtol, atol=noise, msg=lambda text: f"{case}\n{text}"
        )

    close(got.detach(), want.detach(), case.dtype)
    leaves = [at for at, x in enumerate(tensors) if x.requires_grad]
    if leaves:
        # Small integers, so that a half-precision gradient is exact until it is summed.
        seed = torch.randint(-2, 3, want.shape)
        grads = torch.autograd.grad(got, [tensors[at] for at in leaves], seed.to(got.dtype).to(got.device))
        wanted = torch.autograd.grad(want, [references[at] for at in leaves], seed.to(wide))
        for a, b in zip(grads, wanted):
            close(a, b, a.dtype)
