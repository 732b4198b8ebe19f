"""Random programs, grown a statement at a time and kept only while eager accepts them.

An exact program holds small whole numbers in any dtype, so every order of adding gives the same bits.
A smooth one is float64, and has gradients and the ops that round.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32, 48, 70, 300]
DTYPES = ["float32", "float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8", "bool"]
MOST_ELEMENTS = 6000

# {a}, {b} and {c} are tensors, {d} and {e} dimensions of {a}, {n} a small count and {k} a small integer.
VIEWS = """
    {a}.transpose({d}, {e}) | {a}.movedim({d}, {e}) | {a}.unsqueeze({d}) | {a}.flatten() |
    {a}.flatten({d}) | {a}.unflatten({d}, (-1, {n})) | {a}.unflatten({d}, ({n}, -1)) |
    {a}.reshape({a}.shape[::-1]) | {a}[..., {k}:] | {a}[:{k}] | {a}[..., ::{n}] | {a}[1::2] |
    {a}.select({d}, {k}) | {a}.chunk({n}, {d})[{k}] | {a}.narrow({d}, 1, {n}) | {a}.expand_as({b}) |
    {a}.unsqueeze(0).expand({n}, *{a}.shape) | {a}.diagonal({k}, {d}, {e}) | {a}.unfold({d}, {n}, 2) |
    {a}.reshape_as({b}) | {a}.split({n}, {d})[{k}] | {a}.unbind({d})[{k}] | {a}.squeeze() | {a}.detach() |
    {a}.view({a}.dtype) | {a}.contiguous().as_strided(({n}, 2), (1, {n}))
"""
MOVES = """
    {a}.flip({d}) | {a}.roll({k}, {d}) | {a}.contiguous() | {a}.clone() | {a}.tril({k}) | {a}.triu({k}) |
    torch.cat([{a}, {b}], {d}) | torch.cat([{a}, {b}, {c}], {d}) | torch.stack([{a}, {b}], {d}) |
    torch.cat({a}.chunk({n}, {d})[::-1], {d}) | torch.stack([{a}, {a} * 2], -1).flatten(-2) |
    F.pad({a}, ({k}, {n})) | F.pad({a}, (1, 0, {k}, {n}), value=1) |
    {a}.repeat({n}, *[1] * ({a}.ndim - 1)) | {a}.index_select({d}, order({a}, {d})) |
    {a}[order({a}, 0) - {a}.size(0)] | {a}[..., order({a}, -1)[:{n}]] |
    {a}.gather({d}, {b}.long().abs() % {a}.size({d})) | {a}.index_copy({d}, order({a}, {d}), {b}) |
    torch.slice_scatter({a}, {a}.narrow({d}, 1, {n}) * 2, {d}, 1, 1 + {n}) |
    {a}.cumsum({d}).to({a}.dtype) | {a}.sort({d}, stable=True)[0] | {a}.repeat_interleave({n}, {d}) |
    F.pad({a}, ({n}, 1), mode="reflect") | F.pad({a}, (0, {n}), mode="replicate") |
    F.embedding(order({a}, 0).repeat(2, 1), {a}) | F.pixel_shuffle({a}, 2) | torch.diag_embed({a}) |
    torch.select_scatter({a}, {a}.select({d}, {k}) * 2, {d}, {k}) |
    {a}.scatter(-1, order({a}, -1).expand_as({a}), {b}) |
    {a}.contiguous(memory_format=torch.channels_last)
"""
ARITHMETIC = """
    {a} + {b} | {a} - {b} | {a} * {b} | {a} + {k} | {a} * {k} | -{a} | {a} + {b} * {c} | {a} * {b} - {a} |
    {a} + torch.arange({a}.size(-1), device={a}.device) | {a} + {a}.size({d}) |
    {a} + torch.full_like({b}, {n}) | torch._foreach_add([{a}, {b}], [{b}, {c}])[{k}] |
    {a} * (torch.rand({a}.shape, device={a}.device) < 0.5)
"""
SUMS = """
    {a}.sum({d}) | {a}.sum({d}, keepdim=True) | {a}.sum(({d}, {e})) | {a}.sum() |
    {a} - {a}.sum({d}, keepdim=True) | ({a} * {b}).sum({d}, keepdim=True) * {a} |
    {a}.flatten(0, -2).sum(0)
"""
EXACT = """
    {a}.relu() | {a}.abs() | {a}.clamp(-{n}, {n}) | torch.maximum({a}, {b}) | {a} > {b} | {a} == {k} |
    ~{a} | {a} & {b} | {a} // {n} | {a} % {n} | torch.where({a} > 0, {b}, {c}) |
    {a}.masked_fill({b} < 0, {n}) | {a}.to({t}) | {a}.amax({d}) | {a} == {a}.amin({d}, keepdim=True) |
    {a}.argmax({d}) | {a}.min({d})[1] | {a}.any({d}) | {a}.max() | F.max_pool2d({a}, {n}, 2, {n} // 2) |
    {a} * 0.3 | {a} + 0.7
"""
SMOOTH = """
    {a}.tanh() | {a}.sigmoid() * {b} | F.gelu({a}) | F.silu({a}) | {a}.softmax({d}) |
    {a}.log_softmax({d}) | {a}.logsumexp({d}) | {a}.mean({d}, keepdim=True) | {a}.var({d}, correction=0) |
    {a} ** 2 | {a} / ({b} * {b} + 1) | F.layer_norm({a}, {a}.shape[-1:]) |
    F.layer_norm({a}, {b}.shape, {b}, {c}) | F.group_norm({a}, {n}) |
    F.batch_norm({a}, None, None, training=True) | F.avg_pool2d({a}, {n}, 2, {n} // 2) |
    {a} @ {b}.transpose(-1, -2) | F.interpolate({a}, scale_factor=2) |
    F.cross_entropy({a}, order({a}, 0) % {a}.size(1)) |
    {a} * ({a}.pow(2).mean(-1, keepdim=True) + 1).rsqrt() * {b} | F.mse_loss({a}, {a}.flip({d}) * 2) |
    F.rms_norm({a}, {a}.shape[-1:], {b}, 0.1) | F.glu({a}, {d}) | F.adaptive_avg_pool2d({a}, {n}) |
    F.linear(torch.cat([{a}, {b}], -1), torch.cat([{c}, {c}], -1)) | F.linear({a}, {b}) + {c} |
    torch.einsum("...i,...i->...", {a}, {b}) | torch.var_mean({a}, {d}, correction=0)[{k}] |
    F.dropout({a}, 0.5) | torch.lerp({a}, {b}, 0.25) | ({a} * {a} + 1).norm(dim={d})
"""
WRITES = """
    {a}.add_({b}) | {a}.mul_({k}) | {a}.copy_({b}.clone()) | {a}.zero_() | {a}[..., {k}:].sub_(1) |
    {a}[{k}].fill_({n}) | {a}.copy_({a}.flip({d})) |
    {a}.index_put_((order({a}, 0)[:{n}],), {a}[:{n}] * 2) | {a}.add_({a}.sum({d}, keepdim=True)) |
    {a}[:{n}, ..., 1:].copy_({a}[:{n}, ..., :-1] + 1) | {a}.add_({a}.transpose({d}, {e}).clone()) |
    {a}.masked_fill_({b} > 0, {k}) | {a}.index_copy_({d}, order({a}, {d}), {b}.clone()) |
    {a}.diagonal(0, {d}, {e}).mul_(2) | {a}[..., ::{n}].neg_()
"""


def _templates(text):
    return [each.strip() for each in text.split("|")]


def order(x, dim):
    """A permutation of a dimension."""
    return (torch.arange(x.size(dim), device=x.device).flip(0) + 1) % x.size(dim)


@dataclass
class Program:
    smooth: bool
    shapes: list  # for each call, the sizes that the arguments are made from
    arguments: list = field(default_factory=list)  # source, over `new` and the sizes `p`, `q` and `r`
    lines: list = field(default_factory=list)
    returned: list = field(default_factory=list)

    @property
    def source(self):
        names = ", ".join(f"v{n}" for n in range(len(self.arguments)))
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def fn({names}):\n{body}    return [{', '.join(self.returned)}]\n"

    @property
    def draws(self):
        """The names of the values that come from the random stream."""
        return [line.split()[0] for line in self.lines if "rand(" in line or "dropout" in line]

    def function(self):
        scope = {"torch": torch, "F": F, "order": order}
        exec(self.source, scope)
        return scope["fn"]

    def inputs(self, shape, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def new(sizes, dtype):
            if self.smooth:
                return torch.randn(sizes, generator=generator, dtype=dtype).to(device)
            return torch.randint(0 if dtype == torch.uint8 else -3, 4, sizes, generator=generator).to(
                device, dtype
            )

        scope = {"torch": torch, "new": new, **dict(zip("pqr", shape))}
        for n, source in enumerate(self.arguments):
            scope[f"v{n}"] = eval(source, scope)
        return [scope[f"v{n}"] for n in range(len(self.arguments))]

    def __str__(self):
        return f"# p, q, r in {self.shapes}\n# {'; '.join(self.arguments)}\n{self.source}"


def _argument(random, program):
    if program.arguments and not program.smooth and random.random() < 0.08:
        return random.choice(["v0", "v0[...]", "v0.flatten()[1:]", "v0.transpose(0, -1)"])
    dims = random.choice(
        ["p, q, r", "p, q, r", "p, q, r", "q, r", "r,", "p, 1, r", "p, q, 1", "2, p, q, r", ""]
    )
    dtype = f"torch.{'float64' if program.smooth else random.choice(DTYPES)}"
    layouts = [f"new(({dims}), {dtype})"] * 3
    if dims:
        layouts += [
            f"new(({dims})[::-1], {dtype}).permute(*range({dims.count(',') + (dims[-1] != ',')})[::-1])",
            f"new(({dims})[:-1] + (({dims})[-1] + 3,), {dtype})[..., 1:-2]",
        ]
    return random.choice(layouts) + ".requires_grad_()" * (program.smooth and random.random() < 0.6)


def _values(program):
    """Every value of every call, or None unless eager runs the program and stays where it is exact."""
    program.returned = [f"v{n}" for n in range(len(program.arguments) + len(program.lines))]
    try:
        torch.manual_seed(0)
        runs = [program.function()(*program.inputs(shape)) for shape in program.shapes]
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
        return None
    tame = all(
        0 < run[-1].numel() <= MOST_ELEMENTS and run[-1].detach().double().abs().max() < 1000 for run in runs
    )
    return runs if tame and all(run[-1].ndim <= 5 for run in runs) else None


def _adds_exactly(x):
    x = x.double() if x.element_size() > 2 or not x.is_floating_point() else x.double() * (2**24 / 256)
    return bool((x == x.round()).all()) and x.abs().sum() < 2**24


def generate(random):
    shapes = [[random.choice(SIZES) for _ in range(3)]]
    while math.prod(shapes[0]) > MOST_ELEMENTS // 2:
        shapes[0][shapes[0].index(sorted(shapes[0])[1])] = random.choice(SIZES[:4])
    if random.random() < 0.125:  # tracing dynamic sizes takes several times as long
        shapes.append([size + random.choice([0, 1, 2, size]) for size in shapes[0]])
    program = Program(random.random() < 0.4, shapes)
    for _ in range(random.randint(1, 4)):
        program.arguments.append(_argument(random, program))
    kinds = [
        VIEWS,
        VIEWS,
        MOVES,
        MOVES,
        ARITHMETIC,
        ARITHMETIC,
        SUMS,
        WRITES,
        *[SMOOTH if program.smooth else EXACT] * 2,
    ]
    wanted, runs = random.randint(2, 12), [program.inputs(shape) for shape in shapes]
    for _ in range(wanted * 4):
        count = len(program.arguments) + len(program.lines)
        a, b, c = (
            random.choice([count - 1, random.randrange(count), random.randrange(count)]) for _ in range(3)
        )
        rank = max(runs[0][a].ndim, 1)
        template = random.choice(_templates(random.choice(kinds)))
        adds = "sum" in template and not program.smooth
        if adds and not all(_adds_exactly(run[a]) and _adds_exactly(run[b]) for run in runs):
            continue
        numbers = {"d": random.randrange(rank), "e": random.randrange(rank), "n": random.randint(1, 4)}
        numbers |= {"k": random.randint(-2, 3), "t": f"torch.{random.choice(DTYPES)}"}
        program.lines.append(f"v{count} = " + template.format(a=f"v{a}", b=f"v{b}", c=f"v{c}", **numbers))
        if (found := _values(program)) is None or (program.smooth and found[0][-1].dtype != torch.float64):
            program.lines.pop()
            continue
        runs = found
        if len(program.lines) == wanted:
            break
    count = len(program.arguments) + len(program.lines)
    names = [f"v{n}" for n in range(len(program.arguments), count)]
    # An unused draw would be dropped, as docs/limits.md says.
    program.returned = [
        name for name in names if name in (names[-1], *program.draws) or random.random() < 0.3
    ]
    return program
