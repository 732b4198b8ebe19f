"""Workloads on meta tensors, each with its memory-traffic floor, at several sizes.

`WORKLOADS[name]` is full size, and `TINY[name]` has the same structure at a size for the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import layers

Fill = Callable[[Tensor], Any]  # draws values, in place


def meta(
    *shape: int,
    dtype: torch.dtype,
    grad: bool = False,
    nhwc: bool = False,
    fill: Fill = Tensor.normal_,
    dynamic: Sequence[int] = (),
) -> Tensor:
    """A meta tensor that knows how to draw its values, and which of its sizes are not constants."""
    layout = torch.channels_last if nhwc else torch.contiguous_format
    tensor = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout, requires_grad=grad)
    tensor.fill, tensor.dynamic = fill, [dim for dim in dynamic if shape[dim] > 1]
    return like(tensor, "meta", grad)


def like(model: Tensor, device: str | torch.device, grad: bool) -> Tensor:
    """An uninitialised tensor with the layout and marks of one that `meta` made."""
    tensor = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=device)
    tensor.fill, tensor.dynamic = model.fill, model.dynamic
    for dim in model.dynamic:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor.requires_grad_(grad and model.requires_grad)


def _rounded(x: Tensor) -> None:
    """A normal draw, for a dtype that has none of its own."""
    x.copy_(torch.randn(x.shape, device=x.device))


def nbytes(tree: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(tree) if isinstance(x, Tensor))


@dataclass(frozen=True)
class Workload:
    fn: Callable[..., Any]
    inputs: Sequence[Any]
    train: bool = False
    saved: Sequence[int] = ()  # inputs the backward must read again; the rest is recomputed
    mutated: Sequence[int] = ()  # inputs that are overwritten in full
    shared: Sequence[int] = ()  # inputs whose gradient is the same tensor as another input's

    def floor(self) -> int:
        """Bytes if every input is read once and every output is written once, per direction."""
        with torch.no_grad():
            outputs = nbytes(self.fn(*self.inputs))
        total = nbytes(self.inputs) + outputs + nbytes([self.inputs[i] for i in self.mutated])
        if self.train:
            grads = nbytes([x for x in tree_leaves(self.inputs) if x.requires_grad])
            grads -= nbytes([self.inputs[i] for i in self.shared])
            total += outputs + nbytes([self.inputs[i] for i in self.saved]) + grads
        return total

    def make(self, device: str | torch.device) -> tuple[Callable[..., Any], list[Any]]:
        return self.fn, list(self.inputs) if device == "meta" else self.real_inputs(device)

    def real_inputs(self, device: str | torch.device = "cpu") -> list[Any]:
        """Fresh inputs with valid values, drawn from torch's global random stream."""

        def draw(model: Tensor) -> Tensor:
            tensor = like(model, device, self.train)
            model.fill(tensor.detach())
            return tensor

        return tree_map_only(Tensor, draw, list(self.inputs))


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of an 8-billion-parameter language model and of ImageNet training."""

    rows: int = 16384
    width: int = 4096
    ffn: int = 14336
    vocab: int = 131072
    batch: int = 4  # sequences. BERT has 8 times as many, each an eighth as long
    seq: int = 4096
    heads: int = 32
    head: int = 128
    images: int = 32  # batch norm has 4 times as many, with half the channels and 7/8 of the side
    channels: int = 512
    side: int = 64
    repeats: int = 20  # of the optimizer's five parameters; the small graphs have 3 times as many parts
    dtype: torch.dtype = torch.bfloat16
    nhwc: bool = True


LARGE = Sizes()
SIZES = {
    "large": LARGE,
    "odd": Sizes(12289, 5003, 11003, 50257, 3, 3001, 28, 96, 27, 352, 61),
    "small": Sizes(64, 768, 2048, 32000, 1, 128, 12, 64, 1, 128, 32),
    "tiny": Sizes(24, 64, 96, 200, 2, 16, 4, 16, 2, 64, 8, repeats=2),
}


def build(s: Sizes) -> dict[str, Workload]:
    found: dict[str, Workload] = {}
    N, D, f32 = s.rows, s.width, torch.float32

    def t(*shape: int, **keywords: Any) -> Tensor:
        return meta(*shape, **{"dtype": s.dtype, **keywords})

    def g(*shape: int, **keywords: Any) -> Tensor:
        return t(*shape, grad=True, **keywords)

    def matrix(rows: int, columns: int) -> Tensor:
        return g(rows, columns, fill=lambda x: x.normal_(0, columns**-0.5))

    def indices(*shape: int, below: int) -> Tensor:
        return t(*shape, dtype=torch.int64, fill=lambda x: x.random_(below))

    def add(name: str, fn: Callable[..., Any], inputs: list[Any], **keywords: Any) -> None:
        inputs = tree_map_only(Tensor, lambda x: like(x, "meta", grad=False), inputs)
        found[name] = Workload(fn, inputs, **keywords)

    def both(name: str, fn: Callable[..., Any], inputs: list[Any], saved: Sequence[int], **kw: Any) -> None:
        add(name, fn, inputs, **kw)
        found[name + "_train"] = Workload(fn, inputs, True, saved, **kw)

    positive: Fill = lambda x: x.uniform_(0.5, 1.5)

    both("bias_gelu", layers.bias_gelu, [g(N, D), g(D)], (0, 1))
    both("swiglu", layers.swiglu, [g(N, s.ffn), g(N, s.ffn)], (0, 1))
    both("swiglu_packed", layers.swiglu_packed, [g(N, 2 * s.ffn)], (0,))
    both("residual_rmsnorm", layers.residual_rmsnorm, [g(N, D), g(N, D), g(D)], (0, 2), shared=(1,))
    both("layernorm", layers.layernorm, [g(N, D), g(D), g(D)], (0, 1))
    for fn, inputs, saved in [
        (layers.dropout_layernorm, [g(N, D), g(N, D), g(D), g(D)], (0, 2)),
        (layers.softmax_dropout, [g(s.heads, max(N // 4, 1), D // 8), t(max(N // 4, 1), D // 8)], (0,)),
    ]:
        found[f"{fn.__name__}_train"] = Workload(fn, inputs, True, saved)
    for k in (4, 32, 128):  # the names give the large size's row
        add(f"softmax_{k}k", layers.softmax, [t(max(N * 4 // k, 1), D * k // 4)])
    for name, rows, classes in [
        ("cross_entropy", N // 2, s.vocab),
        ("cross_entropy_256k", N // 4, 2 * s.vocab),
    ]:
        rows = max(rows, 1)
        both(name, layers.cross_entropy, [g(rows, classes), indices(rows, below=classes)], (0, 1))
    kv_heads, angles = s.heads // 4, [t(s.seq, s.head), t(s.seq, s.head)]
    q, k = g(s.batch, s.seq, s.heads, s.head), g(s.batch, s.seq, kv_heads, s.head)
    both("rope", layers.rope, [q, k, *angles], (2, 3))
    heads = [t(s.batch, s.heads, s.seq, s.head) for _ in range(3)]
    add("flex_alibi", layers.flex_alibi, [*heads, t(s.head), t(s.heads, dtype=f32, fill=positive)])

    cell = D // 4
    gates = [g(N, 4 * cell), g(N, 4 * cell), g(4 * cell), g(N, cell)]
    both("lstm_cell", layers.lstm_cell, gates, range(4), shared=(1,))

    shapes = [(cell, cell), (cell,), (D, cell), (D,), (cell, D)] * s.repeats
    state = [[t(*shape, fill=fill) for shape in shapes] for fill in [Tensor.normal_] * 3 + [positive]]
    step = lambda: t(dtype=f32, fill=lambda x: x.fill_(10))
    add("adamw_loop", layers.adamw_loop, [*state, step()], mutated=(0, 2, 3))
    add("adamw_foreach", layers.adamw_foreach, [*state, [step() for _ in shapes]], mutated=(0, 2, 3, 4))

    C, side, images = s.channels, s.side * 7 // 8, s.images * 4 if s.images > 1 else 1
    image = lambda **keywords: g(s.images, C, s.side, s.side, nhwc=s.nhwc, **keywords)
    norm = lambda c: [g(c), g(c), t(c), t(c, fill=positive)]
    both("groupnorm_silu", layers.groupnorm_silu, [image(), g(C), g(C)], (0, 1, 2))
    inputs = [g(images, C // 2, side, side, nhwc=s.nhwc), *norm(C // 2)]
    both("batchnorm_relu", layers.batchnorm_relu, inputs, (0, 1, 2), mutated=(3, 4))
    inputs = [g(images, C // 8, 2 * side, 2 * side, nhwc=s.nhwc), *norm(C // 8)]
    both("maxpool_batchnorm", layers.maxpool_batchnorm, inputs, (0, 1, 2), mutated=(3, 4))

    parts = [D - 2 * cell, cell, cell]
    add("cat_matmul", layers.cat_matmul, [*(t(N, part) for part in parts), t(D, D // 8)])
    boxes: Fill = lambda x: x.uniform_()[:, 2:].mul_(0.5).add_(x[:, :2] + 0.1)
    add("box_iou", layers.box_iou, [t(max(N // 2, 1), 4, fill=boxes) for _ in range(2)])
    add("transposed_add", layers.transposed_add, [t(N, D), t(D, N)])
    add("column_sum", layers.column_sum, [t(N, D)])
    add("einsum3", layers.einsum3, [t(N, 64), t(64, N), t(N, 64)])

    add("dynamic_cat", layers.cat_activations, [t(N, part, dynamic=(0, 1)) for part in parts])
    add("dynamic_softmax", layers.softmax, [t(N, D, dynamic=(0, 1))])
    add("dynamic_groupnorm", layers.groupnorm_silu, [image(dynamic=(0, 2, 3)), t(C), t(C)])
    windows, heads = (s.side // 8) ** 2, s.heads // 4  # 7 by 7 positions each, with 13 by 13 offsets
    inputs = [
        g(images * windows, heads, 49, 49),
        g(169, heads),
        indices(49, 49, below=169),
        t(windows, 49, 49),
    ]
    both("window_softmax", layers.window_softmax, inputs, (0, 1, 2, 3))
    count, narrow = 3 * s.repeats, min(D, 256)
    chain = [(matrix(narrow, narrow), t(narrow), t(narrow)) for _ in range(count)]
    add("small_chain", layers.small_chain, [t(8, narrow), chain])
    widths = [16 + 8 * i for i in range(count)]
    add("small_towers", layers.small_towers, [[t(32, w) for w in widths], [t(w) for w in widths]])

    nodes, edges = 10 * N, 150 * N
    with_hubs: Fill = lambda x: x.copy_(torch.rand(x.shape).square() * (nodes - 1))
    inputs = [g(nodes, s.head, dtype=f32), g(s.head, s.head, dtype=f32), indices(edges, below=nodes)]
    inputs += [t(edges, dtype=torch.int64, fill=with_hubs), t(edges, dtype=f32)]
    both("graph_layer", layers.graph_layer, inputs, range(5))
    experts, slots = 8, 8 * max(N // 4, 1)  # two for each token
    inputs = [g(N, cell), *(g(experts, *shape) for shape in [(cell, s.head), (s.head, cell)])]
    inputs += [indices(slots, below=N), g(slots)]
    found["moe_train"] = Workload(layers.mixture_of_experts, inputs, True, range(5))
    inputs = [indices(N, below=s.vocab // 4), indices(N, below=2), g(s.vocab // 4, cell), g(2, cell)]
    found["embeddings_train"] = Workload(layers.embeddings, [*inputs, g(cell), g(cell)], True, range(5))
    add("nucleus_filter", layers.nucleus_filter, [t(max(N // 4, 1), s.vocab // 4)])
    add("min_gru", layers.decayed_average, [t(s.images, s.seq // 8, cell, dtype=f32) for _ in range(2)])

    model, kv = s.heads * s.head, kv_heads * s.head
    sizes = {"q": (model, model), "k": (kv, model), "v": (kv, model), "o": (model, model)}
    sizes |= {"gate": (s.ffn, model), "up": (s.ffn, model), "down": (model, s.ffn)}
    llama = {name: matrix(*size) for name, size in sizes.items()} | {"norm1": g(model), "norm2": g(model)}
    found["llama_train"] = Workload(
        layers.llama_layer, [g(s.batch, s.seq, model), llama, *angles], True, range(4)
    )
    cache = (t(1, kv_heads, s.seq, s.head), t(1, kv_heads, s.seq, s.head), indices(1, below=s.seq))
    add("llama_decode", layers.llama_layer, [t(1, 1, model), llama, t(1, s.head), t(1, s.head), cache])

    for name, dtype, fill in [
        ("int8", torch.int8, Tensor.random_),
        ("float8", torch.float8_e4m3fn, _rounded),
    ]:
        weights = t(s.ffn, model, dtype=dtype, fill=fill)
        add(f"decode_{name}", layers.quantised_linear, [t(1, model), t(model), weights, t(s.ffn)])
    packed = t(s.ffn, model // 2, dtype=torch.uint8, fill=Tensor.random_)
    add("decode_int4", layers.int4_linear, [t(1, model), t(model), packed, t(s.ffn, s.heads)])
    add("norm_float8_rows", layers.norm_float8_rows, [t(N, D), t(D)])
    add("norm_float8_tensor", layers.norm_float8_tensor, [t(N, D), t(D)])
    coarse = g(s.images, C, s.side // 2, s.side // 2, nhwc=s.nhwc)
    both("bilinear_add", layers.bilinear_add, [coarse, image()], (), shared=(1,))

    model = max(model // 256, 2) * 64
    bert = {name: (matrix(model, model), g(model)) for name in "qkvo"}
    bert |= {"up": (matrix(4 * model, model), g(4 * model)), "down": (matrix(model, 4 * model), g(model))}
    bert |= {name: (g(model), g(model)) for name in ("norm1", "norm2")}
    tokens = g(s.batch * 8, s.seq // 8, model) if s.batch > 2 else g(s.batch, s.seq, model)
    add("bert", layers.bert_layer, [tokens, bert])
    found["bert_train"] = Workload(lambda x, w: layers.bert_layer(x, w, 0.1), [tokens, bert], True, (0, 1))
    return found


WORKLOADS = build(LARGE)
TINY = build(SIZES["tiny"])
