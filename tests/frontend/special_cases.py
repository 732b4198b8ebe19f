"""A call of every expanded op, and of every lowering of a reduction or a window.

Each takes images x and y of one shape, and a weight for each channel.
"""

from functools import partial

import torch
import torch.nn.functional as F

SHAPE = 3, 4, 4, 6
CHANNELS = SHAPE[1]


def on_x(fn, *args, **kwargs):
    return lambda x, y, w: fn(x, *args, **kwargs)


def on_pair(fn, **kwargs):
    return lambda x, y, w: fn(x, y, **kwargs)


def labels(x):
    """One for each position but the channel, with some that are ignored."""
    count = x.numel() // CHANNELS
    return (torch.arange(count, device=x.device) % CHANNELS).view(x.shape[:1] + x.shape[2:])


def nll_loss(x, y, w, *, flat, weighted, reduction):
    x = x.movedim(1, -1).flatten(0, -2) if flat else x
    weight = w.detach() if weighted else None
    return F.nll_loss(x, labels(x), weight, ignore_index=2, reduction=reduction)


def binary_cross_entropy(x, y, w):
    """Its operands must be probabilities, and many are 0 or 1. A clamp would hide their gradients."""
    p, target = (each.detach().nan_to_num().clamp(0, 1) for each in (x, y))
    p = p + (x.nan_to_num() - x.detach().nan_to_num())
    return F.binary_cross_entropy(p, target, w.detach()[:, None, None], reduction="none")


def batch_norm(x, y, w, *, training):
    means, variances = y.detach()[1, :, 1, 2].clone(), y.detach()[0, :, 0, 0].abs()
    return F.batch_norm(x, means, variances, w, w.flip(0), training), means, variances


LOSSES = {
    f"{loss.__name__}, {reduction}": on_pair(loss, reduction=reduction, **options)
    for loss, options in [(F.mse_loss, {}), (F.smooth_l1_loss, {"beta": 0.5}), (F.huber_loss, {"delta": 2.0})]
    for reduction in ("none", "mean")
} | {
    "soft margin": lambda x, y, w: F.soft_margin_loss(x, y.detach(), reduction="none"),
    "soft margin, mean": lambda x, y, w: F.soft_margin_loss(x, y.detach()),
    "logits": on_pair(F.binary_cross_entropy_with_logits, reduction="none"),
    "logits, weighted": lambda x, y, w: F.binary_cross_entropy_with_logits(
        x, y, w.detach()[:, None, None], pos_weight=w.detach()[:, None, None]
    ),
    "probabilities": binary_cross_entropy,
    "likelihood": partial(nll_loss, flat=True, weighted=True, reduction="mean"),
    "likelihood of pixels": partial(nll_loss, flat=False, weighted=False, reduction="none"),
    "likelihood of one ignored": lambda x, y, w: F.nll_loss(
        x[1, :, 1, 2], labels(x)[0, 0, 2], ignore_index=2
    ),
}

NORMS = {
    "layer norm": lambda x, y, w: F.layer_norm(x, [6], w.repeat(2)[:6], w.repeat(2)[2:]),
    "group norm": lambda x, y, w: F.group_norm(x, 2, w, w.flip(0)),
    "batch norm": partial(batch_norm, training=True),
    "frozen batch norm": partial(batch_norm, training=False),
    "batch norm alone": on_x(F.batch_norm, None, None, training=True),
}

ACTIVATIONS = {
    "softmax": on_x(torch.softmax, -1),
    "softmax of columns": on_x(torch.softmax, 1),
    "safe softmax": on_x(torch.ops.aten._safe_softmax, -1),
    "log softmax": on_x(torch.log_softmax, -1),
    "logsumexp": on_x(torch.logsumexp, -1),
    "log sigmoid": on_x(F.logsigmoid),
    "glu": on_x(F.glu, 1),
    "relu": on_x(F.relu),
    "prelu": lambda x, y, w: F.prelu(x, w),
}

WINDOWS = {
    "max pool": on_x(F.max_pool2d, 3, 2, 1, return_indices=True),
    "max pool in a row": on_x(F.max_pool2d, (1, 2), return_indices=True),
    "average pool": on_x(F.avg_pool2d, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pool": on_x(F.adaptive_avg_pool2d, (2, 2)),
    "pixel shuffle": on_x(F.pixel_shuffle, 2),
    "pixel unshuffle": on_x(F.pixel_unshuffle, 2),
    "nearest 1d": lambda x, y, w: F.interpolate(x.flatten(2), scale_factor=2),
    "nearest 2d": on_x(F.interpolate, scale_factor=2),
    "nearest 3d": lambda x, y, w: F.interpolate(x[None], scale_factor=2),
}


def without_gradient(fn, *args, **kwargs):
    return lambda x, y, w: fn(x.detach(), *args, **kwargs)


OF_ROWS = (
    torch.sum,
    torch.nansum,
    torch.mean,
    torch.amax,
    torch.amin,
    torch.max,
    torch.min,
    torch.var,
    torch.std,
)
OF_ALL = torch.sum, torch.mean, torch.max, torch.min
REDUCTIONS = {
    **{fn.__name__: on_x(fn, -1) for fn in (*OF_ROWS, torch.var_mean, torch.std_mean)},
    **{f"{fn.__name__} of all": on_x(fn) for fn in OF_ALL},
    **{f"norm {p}": on_x(torch.linalg.vector_norm, p, -1) for p in (0, 1, 2, 3, -1, torch.inf, -torch.inf)},
    "norm of one": lambda x, y, w: torch.linalg.vector_norm(x[..., None], 2, 4),
    "variance of columns": on_x(torch.var, 1),
    "products": lambda x, y, w: (x.detach()[..., 2:4].prod(-1), x.detach()[1, 1, 1, 2:4].prod()),
    "aminmax": without_gradient(torch.aminmax, dim=-1),
    "places": lambda x, y, w: (x.argmax(-1), x.argmin(-1)),
    "counts": lambda x, y, w: (x.count_nonzero(), x.count_nonzero((1, 3))),
    "any": lambda x, y, w: (x.any(), x.any(-1), x.any((0, 1))),
    "all": lambda x, y, w: (x.all(), x.all(-1), x.all((0, 1))),
}

CASES = LOSSES | NORMS | ACTIVATIONS | WINDOWS | REDUCTIONS
