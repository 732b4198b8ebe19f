"""Random programs, each made from its dropout rate, and a judge that has eager stand for another backend."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from fxfuse.tools.compare.judge import Judge
from fxfuse.tools.compare.subject import Subject
from fxfuse.tools.isolation import preserved


def training_step(dtype=torch.float32):
    model = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 4)]).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y, p=0.1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model[1](F.dropout(model[0](x).relu(), p)), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, (torch.randn(32, 16, dtype=dtype), torch.randint(4, (32,)))


def attention():
    fn = lambda q, k, p=0.1: F.dropout((q @ k.mT / 4).softmax(-1), p) @ k
    return fn, (torch.randn(4, 32, 16), torch.randn(4, 32, 16))


def dropped_paths():
    """A few coins for each call, so that the values are far from normal."""
    return lambda x, p=0.1: x + x.sin() * (torch.rand(4, 1) > p) / (1 - p), (torch.randn(4, 16),)


def heavy_tails():
    return lambda x: (x * torch.empty_like(x).cauchy_(), torch.randn(()).mul(3).exp()), (torch.randn(8),)


def sampling():
    return lambda x: (x.softmax(-1).multinomial(1), x[torch.rand(4) > 0.3]), (torch.randn(4, 10) * 3,)


def rare_write():
    return lambda x: x.mul_(2).sum() if torch.rand(()) < 0.2 else x.sum(), (torch.randn(8),)


PROGRAMS = [training_step, attention, dropped_paths, heavy_tails, sampling, rare_write]


def on_another_stream(fn, stream=0, **changed):
    def run(*args):
        torch.manual_seed(torch.randint(1 << 31, ()).item() + stream)
        return fn(*args, **changed)

    return run


@contextlib.contextmanager
def judging(fn, args, backward=False):
    """Yields a function that judges another function against `fn`."""
    with preserved(fn, args) as isolated:
        subject = Subject(fn, *isolated, backward)
        subject.settle()
        with torch.set_grad_enabled(subject.needs_grad):
            judge = Judge(subject)
            yield lambda other: judge.judge(subject.observe(other), other)
