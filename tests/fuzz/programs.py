"""Random programs, grown a statement at a time and kept only while eager accepts them.

An exact program holds small whole numbers in any dtype, so every order of adding gives the same bits.
A smooth one is float64, and has gradients and the ops that round.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32, 48, 64, 70, 300, 1024]
DTYPES = ["float32", "float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8", "bool"]
MOST_ELEMENTS = 9000
MOST_WHEN_BROADCAST = 1 << 26  # eager tries each line before its result's size is judged
# Machine code is quick enough for sizes at which rows fill the stack, and threads start.
LARGE_SIZES, MOST_WHEN_LARGE = [2, 3, 4, 5, 16, 24, 33, 64, 64, 100, 128, 257, 512, 4096, 9001], 400_000
EAGERS_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError)

# {a}, {b} and {c} are tensors, {d} and {e} dimensions of {a}, {n} a small count and {k} a small integer.
# {m} is a multiple of a power of two, {w} a divisor, and {t} a dtype.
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
    torch.stack([{a}.select({d}, i * {n} % {a}.size({d})) * 2 for i in range(7)]) |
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
    {a}.flatten(0, -2).sum(0) | {a}.cumsum({d}) - {b} | {a}.flip({d}).cumsum({d}).flip({d}) |
    ({a} * {b}).cumsum({d}) - {a}.sum({d}, keepdim=True) | {a}.flatten({d}).cumsum(-1).view({a}.shape) |
    {a}.index_add({d}, order({a}, {d}) // {n}, {b}) | {a}.index_add_(0, order({a}, 0) % {n}, {b} * 2) |
    {a}[:{n}].index_add(0, order({a}, 0) % {n}, {a}[order({a}, 0)]) |
    {a}.index_put((order({a}, 0)[:{n}] // 2 - 1,), {b}[:{n}], accumulate=True) |
    {a}.scatter_add({d}, (ramp({a}, {d}) // {n}).expand_as({a}), {b}) |
    {a}.scatter_add(0, (ramp({a}, 0) // {n}).repeat(1, *{a}.shape[1:]), {b}) |
    ({a} - {a}.sum({d}, keepdim=True)).abs().amax() - {a} |
    {a}.scatter_reduce({d}, places({a}) % {a}.size({d}) // 2, {b}, "sum", include_self=False)
"""
EXACT = """
    {a}.relu() | {a}.abs() | {a}.clamp(-{n}, {n}) | torch.maximum({a}, {b}) | {a} > {b} | {a} == {k} |
    ~{a} | {a} & {b} | {a} // {n} | {a} % {n} | torch.where({a} > 0, {b}, {c}) |
    {a}.masked_fill({b} < 0, {n}) | {a}.to({t}) | {a}.amax({d}) | {a} == {a}.amin({d}, keepdim=True) |
    {a}.argmax({d}) | {a}.min({d})[1] | {a}.any({d}) | {a}.max() | F.max_pool2d({a}, {n}, 2, {n} // 2) |
    {a}.sign().cumprod({d}) | {a}.scatter_reduce(0, (ramp({a}, 0) % {n}).expand_as({a}), {b}, "amax") |
    {a}.scatter_reduce({d}, (ramp({a}, {d}) // 3).expand_as({a}), {b}, "amin", include_self=False) |
    {a}.index_reduce({d}, order({a}, {d}) // {n}, {b}, "amax") | {a} * 0.3 | {a} + 0.7
"""
INTEGERS = """
    {a} + (ramp({a}, {d}) - {m}) % {w} | {a} * (places({a}) - {m}).fmod({w}) | (places({a}) - {m}) % {w} |
    {a} + (places({a}) - {m}).div({w}, rounding_mode="trunc") | {a} - (ramp({a}, {d}) - {m}) // {w} |
    (ramp({a}, {d}) - {m}).to({t}).expand_as({a}) | (ramp({a}, {d}) + ramp({a}, {e}) < {m}) * {a} |
    {a}.index_select({d}, (ramp({a}, {d}).flatten() - {m}) % {a}.size({d})) | {a}.roll({m}, {d}) |
    {a}.fmod({w}) | {a}.div({w}, rounding_mode="trunc") | {a} % ({b}.abs() + 1) | {a} // ({b}.abs() + 1) |
    {a} << {b} | {a} >> {b} | {a} ^ {b} | {a}.long() << ({b}.long() << 32) + 1 | {a}.long() >> {b} * 2**32 |
    ({a} * {b}).to({t}) | ({a} * ramp({a}, {d})).to({t}) | ({a}.view(torch.uint8) ^ 1).to({t}) |
    {a}.float() @ torch.eye({a}.size(-1), device={a}.device) | {a}.copy_(places({a}) % {w}) |
    {a}.copy_((ramp({a}, {d}) - {m}).fmod({w})) |
    torch.stack([{a}.float() * 0 + 0.1] * 2, -1).var({d} % {a}.ndim, correction=0) == 0
"""
QUANTISED = """
    {a}.clamp(-400, 400).to(torch.float8_e4m3fn).to({t}) | ({a} * 0.3).to(torch.float8_e5m2).float() |
    torch.cat([{a}.to(torch.float8_e5m2), {b}.to(torch.float8_e5m2)], {d}).to({t}) |
    times(({a}.long() % 3).float(), {n}) | times(({a}.long() % 5).to(torch.float8_e4m3fn).half().mT, {n}) |
    times(torch.stack([{a}.long() & 3, {a}.long() >> 2 & 3], -1).flatten(-2).float(), {n}) |
    times(torch.cat([{a}.long() & 3, {a}.long() >> 2 & 3], -1).bfloat16() - 1, {n}) |
    times(({a}.long()[..., None] >> torch.arange(4, device={a}.device) & 1).flatten(-2).double(), {n})
"""
DROPOUTS = """
    F.dropout({a}.float() + 1, 0.5) | F.dropout({a}.to({t}) * 1.0, 0.75) |
    F.dropout({a} * 2.0, 0.5, inplace=True) |
    F.dropout(torch.stack([{a}] * 8, {d}).bfloat16(), 0.5).amax({d}) | F.dropout1d({a}.float(), 0.5) |
    F.dropout(torch.cat([{a}.half()] * 4, {d}).transpose({d}, {e}), 0.5) |
    F.dropout(torch.stack([{a}.float()] * 4, -1)[{n}:], 0.75) | torch.empty_like({a}).bernoulli_(0.3)
"""
SMOOTH = """
    {a}.tanh() | {a}.sigmoid() * {b} | F.gelu({a}) | F.silu({a}) | {a}.softmax({d}) |
    {a}.log_softmax({d}) | {a}.logsumexp({d}) | {a}.mean({d}, keepdim=True) | {a}.var({d}, correction=0) |
    {a} ** 2 | {a} / ({b} * {b} + 1) | F.layer_norm({a}, {a}.shape[-1:]) |
    F.layer_norm({a}, {b}.shape, {b}, {c}) | F.group_norm({a}, {n}) |
    F.batch_norm({a}, None, None, training=True) | F.avg_pool2d({a}, {n}, 2, {n} // 2) |
    {a} @ {b}.transpose(-1, -2) | F.interpolate({a}, scale_factor=2) |
    F.interpolate({a}[None], scale_factor={n} + 0.5, mode="bilinear") |
    F.interpolate({a}, {n} * 5, mode="linear", align_corners=True) |
    F.cross_entropy({a}, order({a}, 0) % {a}.size(1)) |
    {a} * ({a}.pow(2).mean(-1, keepdim=True) + 1).rsqrt() * {b} | F.mse_loss({a}, {a}.flip({d}) * 2) |
    F.rms_norm({a}, {a}.shape[-1:], {b}, 0.1) | F.glu({a}, {d}) | F.adaptive_avg_pool2d({a}, {n}) |
    F.linear(torch.cat([{a}, {b}], -1), torch.cat([{c}, {c}], -1)) | F.linear({a}, {b}) + {c} |
    torch.einsum("...i,...i->...", {a}, {b}) | torch.var_mean({a}, {d}, correction=0)[{k}] |
    {a}.logcumsumexp({d}) | {a}.softmax({d}).cumsum({d}) * 0.7071 | {a}.tanh().cumprod({d}) |
    {a}.scatter_reduce(0, (ramp({a}, 0) // {n}).expand_as({a}), {b}, "mean", include_self={k} > 0) |
    F.embedding(order({a}, 0) // {n}, {a}, padding_idx=0) |
    torch.utils.checkpoint.checkpoint(torch.log_softmax, {a} * 2, {d}, use_reentrant=False) |
    F.dropout({a}, 0.5) | torch.lerp({a}, {b}, 0.25) | ({a} * {a} + 1).norm(dim={d})
"""
WRITES = """
    {a}.add_({b}) | {a}.mul_({k}) | {a}.copy_({b}.clone()) | {a}.zero_() | {a}[..., {k}:].sub_(1) |
    {a}[{k}].fill_({n}) | {a}.copy_({a}.flip({d})) |
    {a}.index_put_((order({a}, 0)[:{n}],), {a}[:{n}] * 2) | {a}.add_({a}.sum({d}, keepdim=True)) |
    {a}[:{n}, ..., 1:].copy_({a}[:{n}, ..., :-1] + 1) | {a}.add_({a}.transpose({d}, {e}).clone()) |
    {a}.masked_fill_({b} > 0, {k}) | {a}.index_copy_({d}, order({a}, {d}), {b}.clone()) |
    ([{a}.select({d}, i).copy_({b}.select({d}, i - {n}) + 1) for i in range(6)], {a})[1] |
    ([{a}.narrow({d}, i * {k}, {n}).add_(i) for i in range(6)], {a})[1] |
    {a}.diagonal(0, {d}, {e}).mul_(2) | {a}[..., ::{n}].neg_() |
    (torch._foreach_mul_([{a}, {b}], [{b}, {a}]), {a})[1] |
    (torch._foreach_add_([{a}, {a}], [{b}.clone(), {c}.clone()]), {a})[1]
"""
# Eager refuses these for some dtypes, values or sizes.
REFUSED = """
    {a}.softmax({d}) | {a}.log_softmax({d}) | {a}.mean({d}) | {a}.var() | F.layer_norm({a}, {a}.shape[-1:]) |
    F.gelu({a}) | -{a} | {a} - {b} | {a} & {b} | {a}.argmax({d}) | {a}[:0].amax(0) | {a}.clamp(max=2**40) |
    F.smooth_l1_loss({a}, {a}, beta={k} - 4.0) | {a}.masked_fill({b} < 0, 300) | {a}.masked_fill({b}, 1) |
    {a}.scatter(-1, order({a}, -1).expand_as({a}), 70000) | {a}.gather({d}, {b}) | {a}.add_({b}) |
    F.pad({a}, (2 * {m}, 0), mode="reflect") | F.avg_pool2d({a}, 2, 2, {n}) | {a} ** -{n}
"""


def _templates(text):
    return [each.strip() for each in text.split("|")]


def order(x, dim):
    """A permutation of a dimension."""
    return (torch.arange(x.size(dim), device=x.device).flip(0) + 1) % x.size(dim)


def ramp(x, dim):
    """Each element's position along a dimension."""
    return torch.arange(x.size(dim), device=x.device).view(-1, *[1] * (x.ndim - dim % x.ndim - 1))


def places(x):
    """Each element's position among all."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def times(matrix, rows):
    """A few rows of small whole numbers, times the matrix."""
    vectors = torch.arange(rows * matrix.size(-1), device=matrix.device).view(rows, -1) % 3 - 1
    return vectors.to(matrix.dtype) @ matrix.mT


@dataclass
class Program:
    smooth: bool
    shapes: list  # for each call, the sizes that the arguments are made from
    most_elements: int = MOST_ELEMENTS
    arguments: list = field(default_factory=list)  # source, over `new` and the sizes `p`, `q` and `r`
    lines: list = field(default_factory=list)
    returned: list = field(default_factory=list)
    unused: list = field(default_factory=list)  # positions of results that get no gradient
    refused: bool = False  # the CPU's eager raises an error at its last line

    @property
    def source(self):
        names = ", ".join(f"v{n}" for n in range(len(self.arguments)))
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def fn({names}):\n{body}    return [{', '.join(self.returned)}]\n"

    @property
    def draws(self):
        return any("rand(" in line or "dropout" in line or "bernoulli" in line for line in self.lines)

    def function(self):
        scope = {"torch": torch, "F": F, "order": order, "ramp": ramp, "places": places, "times": times}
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
        return (
            f"# p, q, r in {self.shapes}\n# {'; '.join(self.arguments)}; unused: {self.unused}\n{self.source}"
        )


def _argument(random, program):
    if program.arguments and not program.smooth and random.random() < 0.08:
        return random.choice(
            ["v0", "v0[...]", "v0.flatten()[1:]", "v0.transpose(0, -1)", "torch.from_dlpack(v0)"]
        )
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


def _runs(program):
    """Every value of every call, or None if eager raises."""
    program.returned = [f"v{n}" for n in range(len(program.arguments) + len(program.lines))]
    try:
        torch.manual_seed(0)
        return [program.function()(*program.inputs(shape)) for shape in program.shapes]
    except EAGERS_ERRORS:
        return None


def _values(program):
    """The same, but None unless the program stays where it is exact."""
    if (runs := _runs(program)) is None:
        return None
    is_tame = lambda x: 0 < x.numel() <= program.most_elements and x.detach().double().abs().max() < 1000
    return runs if all(is_tame(run[-1]) and run[-1].ndim <= 5 for run in runs) else None


def _overlaps_itself(x):
    offsets = torch.arange(x.untyped_storage().nbytes() // x.element_size()).as_strided(x.shape, x.stride())
    return len(offsets.unique()) < x.numel()


def _adds_exactly(x):
    x = x.double() if x.element_size() > 2 or not x.is_floating_point() else x.double() * (2**24 / 256)
    return bool((x == x.round()).all()) and x.abs().sum() < 2**24


def _broadcast_elements(tensors):
    try:
        return math.prod(torch.broadcast_shapes(*(x.shape for x in tensors)))
    except RuntimeError:
        return 0


def _statement(random, program, kind, runs):
    """A line that makes the next value, or None if it could add inexactly or fill the machine's memory."""
    count = len(program.arguments) + len(program.lines)
    a, b, c = (random.choice([count - 1, random.randrange(count), random.randrange(count)]) for _ in range(3))
    rank = max(runs[0][a].ndim, 1)
    template = random.choice(_templates(kind))
    adds = (kind is SUMS or "sum" in template) and not program.smooth
    if adds and not all(_adds_exactly(run[a]) and _adds_exactly(run[b]) for run in runs):
        return None
    # Eager's result would overlap as the operand does, and what a write to it leaves there is undefined.
    if "_scatter(" in template and any(_overlaps_itself(run[a]) for run in runs):
        return None
    if "as_strided" in template and runs[0][a].ndim == 0:  # a loss's storage holds eager's leftovers
        return None
    numbers = {"d": random.randrange(rank), "e": random.randrange(rank), "n": random.randint(1, 4)}
    numbers |= {"k": random.randint(-2, 3), "t": f"torch.{random.choice(DTYPES)}"}
    numbers |= {"m": random.choice([4, 8, 16, 48, 128, 512]), "w": random.choice([3, 4, 12, 12, 24, -8])}
    operands = [at for name, at in zip("abc", (a, b, c)) if f"{{{name}}}" in template]
    if any(_broadcast_elements([run[at] for at in operands]) > MOST_WHEN_BROADCAST for run in runs):
        return None
    return f"v{count} = " + template.format(a=f"v{a}", b=f"v{b}", c=f"v{c}", **numbers)


def _add_refused_line(random, program, runs):
    for _ in range(8):
        if line := _statement(random, program, REFUSED, runs):
            program.lines.append(line)
            if _runs(program) is None:
                program.refused = True
                return
            program.lines.pop()


def generate(random, large=False):
    sizes, most = (LARGE_SIZES, MOST_WHEN_LARGE) if large else (SIZES, MOST_ELEMENTS)
    shapes = [[random.choice(sizes) for _ in range(3)]]
    while math.prod(shapes[0]) > most // 2:
        shapes[0][shapes[0].index(sorted(shapes[0])[1])] = random.choice(sizes[:4])
    if random.random() < 0.125:  # tracing dynamic sizes takes several times as long
        shapes.append([size + random.choice([0, 1, 2, size]) for size in shapes[0]])
    program = Program(random.random() < 0.4, shapes, most)
    for _ in range(random.randint(1, 4)):
        program.arguments.append(_argument(random, program))
    own = [SMOOTH] * 2 if program.smooth else [EXACT, INTEGERS] * 2 + [QUANTISED, DROPOUTS]
    kinds = [VIEWS, VIEWS, MOVES, MOVES, ARITHMETIC, ARITHMETIC, SUMS, WRITES, *own]
    wanted, runs = random.randint(2, 12), [program.inputs(shape) for shape in shapes]
    for _ in range(wanted * 4):
        if (line := _statement(random, program, random.choice(kinds), runs)) is None:
            continue
        program.lines.append(line)
        if (found := _values(program)) is None or (program.smooth and found[0][-1].dtype != torch.float64):
            program.lines.pop()
            continue
        runs = found
        if len(program.lines) == wanted:
            break
    if len(shapes) == 1 and not program.smooth and random.random() < 0.1:
        _add_refused_line(random, program, runs)
    names = [line.split()[0] for line in program.lines]
    program.returned = [name for name in names if name == names[-1] or random.random() < 0.3]
    program.unused = [at for at in range(len(program.returned)) if random.random() < 0.2]
    return program
