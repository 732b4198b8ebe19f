"""CPU code for the CUDA kernels that have no twin in ATen, or whose twin gives another kind of result."""

import functools

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from fxfuse.backends.triton.build import build
from fxfuse.ir.dtypes import HALVES
from tests.backends.triton.sources import kernel
from tests.support import ptx

aten = torch.ops.aten


def _batch_norm(x, *arguments):
    return *aten.native_batch_norm(x, *arguments), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, weight, *statistics):
    *statistics, epsilon, _reserve = statistics
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, epsilon, [True] * 3)


def _in_float32(op, *arguments, **options):
    """A product of 16-bit operands that gives its float32 sums."""
    dtype = options.pop("out_dtype", None) or arguments[-1]
    out = options.pop("out", None)
    result = op(*(x.float() for x in arguments if torch.is_tensor(x)), **options).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _widened(x):
    return x.float() if torch.is_tensor(x) and x.dtype in HALVES else x


def _by_channel(values, x, absent=None):
    return absent if values is None else values.view(-1, *[1] * (x.ndim - 2))


def _training_batch_norm(input, weight, bias, momentum, eps, running_mean=None, running_var=None, **_):
    """The CPU's adds in float64."""
    rows = input.transpose(0, 1).flatten(1)
    mean, squares = _moments(rows)
    for running, new in (running_mean, mean), (running_var, squares / (rows.size(1) - 1)):
        if running is not None:
            running.copy_(new * momentum + running * (1 - momentum))
    scale = (squares / rows.size(1) + eps).rsqrt()
    centred = _by_channel(weight, input, 1) * (input - _by_channel(mean, input))
    return centred * _by_channel(scale, input) + _by_channel(bias, input, 0), mean, scale


def _norm(op, *arguments):
    """It computes in float32, and keeps its statistics so. A batch norm's result has its operand's layout."""
    wide = list(map(_widened, arguments))
    given = named(op, wide, {})
    result, *statistics = _training_batch_norm(**given) if given.get("training") else op(*wide)
    for slot, narrow, used in zip(op._schema.arguments, arguments, wide):
        if slot.name.startswith("running_") and narrow is not used:
            narrow.copy_(used)
    return torch.empty_like(arguments[0] if "batch" in op.name() else result, dtype=arguments[0].dtype).copy_(
        result
    ), *statistics


def _training_batch_norm_gradient(grad_out, input, weight, save_mean, save_invstd, **_):
    """Its sums can overflow, where the CPU's in float64 don't."""
    others = [0, *range(2, input.ndim)]
    centred, scale = input - _by_channel(save_mean, input), _by_channel(save_invstd, input)
    slope = (grad_out * centred).mean(others, keepdim=True) * scale * scale
    return (
        (grad_out - centred * slope - grad_out.mean(others, keepdim=True))
        * scale
        * _by_channel(weight, input, 1)
    )


def _norm_backward(op, *arguments):
    given = named(op, arguments, {})
    x, parameter = given["input"], given["weight"] if given["weight"] is not None else given["input"]
    wide = list(map(_widened, arguments))
    of_x, *of_parameters = op(*wide)
    if given.get("train") and of_x is not None:
        of_x.copy_(_training_batch_norm_gradient(**named(op, wide, {})))
    gradients = zip((of_x, *of_parameters), (x, parameter, parameter))
    return tuple(None if gradient is None else gradient.to(like.dtype) for gradient, like in gradients)


def _log_sigmoid(x):
    """It keeps its operand's layout, and no buffer for the backward."""
    return torch.empty_like(x).copy_(aten.log_sigmoid_forward(x)[0]), x.new_empty(0)


def _log_sigmoid_backward(grad, x, _buffer):
    z = (-_widened(x).abs()).exp()
    return (_widened(grad) * torch.where(x < 0, 1 - z / (1 + z), z / (1 + z))).to(x.dtype)


def _from_math_library(op, *operands):
    """ATen calls CUDA's, which differs from the CPU's near overflow, and near lgamma's zeros."""
    result = op(*operands)
    if not (result.is_floating_point() and result.numel()):
        return result
    values = torch.stack([_widened(x.to(result.dtype)).expand_as(result) for x in operands]).contiguous()
    loads = ", ".join(f"tl.load(x + {position} * n + i, i < n)" for position in range(len(operands)))
    body = f"""
        i = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(x + i, libdevice.{op.overloadpacket.__name__}({loads}), i < n)
    """
    (binary,) = build([kernel(f"x:*fp{8 * values.itemsize} n:i32", body)], 90)
    start, count = values.data_ptr(), result.numel()
    ptx.run(binary.ptx, (-(-count // 128), 1, 1), [start, count, 0, 0], 0, [(start, start + values.nbytes)])
    return result.copy_(values[0])


def _nearest(op, x, *arguments):
    """CUDA finds each source in float32, even for a float64 tensor."""
    if x.dtype != torch.float64:
        return op(x, *arguments)
    places = torch.arange(x[0, 0].numel(), dtype=torch.float32).view(1, 1, *x.shape[2:])
    return op(x, *arguments).copy_(x.flatten(2)[:, :, op(places, *arguments)[0, 0].long()])


def _moments(rows):
    """Welford's mean and sum of squares: each lane takes its share, and then they pair up."""
    lanes = 32 if rows.size(1) < 4096 else 512
    state = rows.new_zeros(3, len(rows), lanes)
    for chunk in rows.split(lanes, 1):
        mean, squares, count = state[:, :, : chunk.size(1)]
        gap = chunk - mean
        mean += gap / count.add_(1)
        squares += gap * (chunk - mean)
    while state.size(2) > 1:
        a, b = state.chunk(2, 2)
        gap, count = b[0] - a[0], a[2] + b[2]
        share = b[2] / count
        both = torch.stack([a[0] + gap * share, a[1] + b[1] + gap * gap * a[2] * share, count])
        state = torch.where(b[2] == 0, a, both)
    return state[0, :, 0], state[1, :, 0]


def _variance(op, x, dim=None, *, correction=None, keepdim=False):
    """The CPU's is computed in float64."""
    results = op(x, dim, correction=correction, keepdim=keepdim)
    spread, *means = tree_leaves(results)
    if x.dtype in (*HALVES, torch.float32) and x.numel() and x.ndim:
        dims = dim or list(range(x.ndim))
        rows = x.float().movedim(dims, list(range(-len(dims), 0))).reshape(spread.numel(), -1)
        mean, squares = _moments(rows)
        variance = squares / max(rows.size(1) - (1 if correction is None else correction), 0)
        for result, values in zip(
            (spread, *means), (variance.sqrt() if "std" in op.name() else variance, mean)
        ):
            result.copy_(values.view(result.shape))
    return results


def _likelihood(x, target, weight, reduction, ignore_index):
    """The mean of a lone sample that is ignored is 0."""
    loss, total = aten.nll_loss_forward(x, target, weight, reduction, ignore_index)
    return loss.zero_() if x.ndim == 1 and target.item() == ignore_index else loss, total


def _contiguous(op, *arguments):
    return op(*tree_map_only(torch.Tensor, torch.Tensor.contiguous, arguments))


def named(op, args, kwargs):
    slots = op._schema.arguments
    defaults = {slot.name: slot.default_value for slot in slots}
    return defaults | dict(zip((slot.name for slot in slots), args)) | kwargs


def _laid_out(op, args, kwargs):
    """Zeros, in the layouts that the op's meta kernel gives."""
    to_meta = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    zeros = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_()
    return list(tree_map_only(torch.Tensor, zeros, op(*args, **kwargs)))


def _attention_weights(given, seed):
    """The keys and values for each query's head, the probabilities, and the factors of their dropout."""
    query = given["query"].float()
    key, value = (
        given[name].float().repeat_interleave(query.size(1) // given[name].size(1), 1)
        for name in ("key", "value")
    )
    scale = given["scale"] or query.size(-1) ** -0.5
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given["is_causal"]:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    kept = torch.ones(())
    if rate := given["dropout_p"]:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
        kept = (draws >= rate) / (1 - rate)
    return key, value, scale, aten._safe_softmax(scores, -1), kept


def _attention(op, *args, **kwargs):
    """The backward computes everything again, so the place of the logsumexp is free to hold a seed."""
    given, results = named(op, args, kwargs), _laid_out(op, args, kwargs)
    seed = int(torch.randint(2**24, ())) if given["dropout_p"] else 0
    _, value, _, probabilities, kept = _attention_weights(given, seed)
    results[0].copy_(probabilities * kept @ value)
    results[1].fill_(seed)
    return tuple(results)


def _attention_backward(op, grad, *args, **kwargs):
    given, results = named(op, (grad, *args), kwargs), _laid_out(op, (grad, *args), kwargs)
    seed = int(given["logsumexp"].flatten()[0]) if given["dropout_p"] else 0
    key, value, scale, probabilities, kept = _attention_weights(given, seed)
    of_probabilities = grad.float() @ value.mT * kept
    of_scores = probabilities * (of_probabilities - (of_probabilities * probabilities).sum(-1, keepdim=True))
    of_key = of_scores.mT @ given["query"].float() * scale
    of_value = (probabilities * kept).mT @ grad.float()
    grouped = lambda x: x.unflatten(1, (given["key"].size(1), -1)).sum(2)
    for result, gradient in zip(
        results, (of_scores @ key * scale, grouped(of_key), grouped(of_value), of_scores)
    ):
        if result is not None:
            result.copy_(gradient.sum_to_size(result.shape))
    return tuple(results)


TWINS = {
    aten.nll_loss_forward.default: _likelihood,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
}
for _op in aten.convolution.default, aten.convolution_backward.default, aten.ldexp.Tensor:
    TWINS[_op] = _op  # one function serves every device, and picks a kernel itself
for _op in aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default:
    TWINS[_op] = decomposition_table[_op]
for _op in (
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_layer_norm.default,
):
    TWINS[_op] = functools.partial(_norm, _op)
for _op in aten.native_batch_norm_backward.default, aten.native_layer_norm_backward.default:
    TWINS[_op] = functools.partial(_norm_backward, _op)
for _op in aten.roll.default, aten.native_group_norm.default, aten.native_group_norm_backward.default:
    TWINS[_op] = functools.partial(_contiguous, _op)
for _name in "reflection_pad2d", "replication_pad2d", "reflection_pad3d", "replication_pad3d":
    for _op in getattr(aten, _name).default, getattr(aten, f"{_name}_backward").default:
        TWINS[_op] = functools.partial(_contiguous, _op)
for _op in aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d:
    TWINS[_op.default] = functools.partial(_nearest, _op.default)
for _op in aten.var, aten.std, aten.var_mean, aten.std_mean:
    TWINS[_op.correction] = functools.partial(_variance, _op.correction)
for _op in aten.lgamma.default, aten.hypot.default, aten.pow.Tensor_Tensor:
    TWINS[_op] = functools.partial(_from_math_library, _op)
for _packet in aten.mm, aten.addmm, aten.bmm, aten.baddbmm:
    TWINS |= dict.fromkeys(
        [_packet.dtype, _packet.dtype_out], functools.partial(_in_float32, _packet.default)
    )
for _kind in "efficient", "flash", "cudnn":
    for _suffix, _twin in ("", _attention), ("_backward", _attention_backward):
        _op = getattr(aten, f"_scaled_dot_product_{_kind}_attention{_suffix}").default
        TWINS[_op] = functools.partial(_twin, _op)
