"""Ways of writing a program for which a compiler can make a far worse plan than it needs to."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import Workload, meta

CHUNKS, SHUFFLES = 8, 18


def checkpointed_loss(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    def loss(rows: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(rows, head).float(), wanted, reduction="sum")

    chunks = zip(x.chunk(CHUNKS), targets.chunk(CHUNKS))
    return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks) / len(x)


def fill_rows(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    for i in range(len(x)):
        out[i] = x[i].sin() * 2
    return out


def softmax_total(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    top = x.amax(-1, keepdim=True)
    terms = (x - top).exp()
    total = terms.sum(-1, keepdim=True)
    return top, total, (terms / total).square().sum()


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(student.float().log_softmax(-1), teacher.float().softmax(-1), reduction="batchmean")


def lone_write(x: Tensor, weight: Tensor, row: Tensor) -> Tensor:
    return (x @ weight).select_scatter(row, 0, 0)


def shuffles(x: Tensor) -> Tensor:
    for _ in range(SHUFFLES):
        x = x.view(8, 6, 10).transpose(1, 2).reshape(8, 60) + 1
    return x


def unrolled_rnn(x: Tensor, state: Tensor, from_input: Tensor, from_state: Tensor, bias: Tensor) -> Tensor:
    states = []
    for step in range(len(x)):
        states.append(state := torch.tanh(x[step] @ from_input + state @ from_state + bias))
    return torch.stack(states)


def _half(*shape: int, grad: bool = False) -> Tensor:
    return meta(*shape, dtype=torch.bfloat16, grad=grad)


def _weight(rows: int, columns: int, grad: bool = True) -> Tensor:
    return meta(rows, columns, dtype=torch.bfloat16, grad=grad, fill=lambda x: x.normal_(0, columns**-0.5))


_TARGETS = meta(16384, dtype=torch.int64, fill=lambda x: x.random_(128256))
_RNN = [
    _half(125, 32, 256, grad=True),
    _half(32, 256),
    _weight(256, 256),
    _weight(256, 256),
    _half(256, grad=True),
]
PATTERNS = {
    "checkpointed_loss_train": Workload(
        checkpointed_loss, [_half(16384, 2048, grad=True), _weight(128256, 2048), _TARGETS], True, range(3)
    ),
    "fill_rows": Workload(fill_rows, [_half(250, 65536)]),
    "fill_rows_train": Workload(fill_rows, [_half(64, 262144, grad=True)], True, (0,)),
    "softmax_total": Workload(softmax_total, [meta(8192, 131072, dtype=torch.float32)]),
    "kl_divergence": Workload(kl_divergence, [_half(8192, 32000), _half(8192, 32000)]),
    "lone_write": Workload(lone_write, [_half(16384, 256), _weight(256, 4096, grad=False), _half(4096)]),
    # These two are for their compile time.
    "shuffles": Workload(shuffles, [_half(8, 60)]),
    "unrolled_rnn_train": Workload(unrolled_rnn, _RNN, True, range(5)),
}
