"""One of two gloo ranks: `python -m tests.support.ranks RANK FOLDER`. It writes a verdict for each case."""

import datetime
import functools
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fxfuse.backend import backend
from fxfuse.ir.steps import Call
from tests.support.scenarios import PATHS, assert_plays_alike


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


class Chain(nn.Sequential):
    def forward(self, x):  # Dynamo would skip torch's own
        for layer in self:
            x = layer(x).tanh() * 2
        return x


def model():
    return Chain(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8))


def own_batch():
    return torch.randn(2, 4, 8)[dist.get_rank()].clone()


def train(module, batch, steps=2):
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (out := module(batch)).sin().sum().backward()
        optimizer.step()
    return out.clone(), [p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters()]


def ddp(compile, device):
    """The middle weight fills a bucket, so Dynamo splits the graph there."""
    layers = nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 512), nn.LayerNorm(512)
    wrapped = nn.parallel.DistributedDataParallel(Chain(*layers), bucket_cap_mb=1)
    return train(compile(wrapped, fullgraph=False), own_batch())


def fsdp(compile, device):
    """Parameters are freed after the forward, and come back at other addresses."""
    module = model()
    outer = nn.Sequential(fully_shard(compile(module), mesh=mesh()))
    return train(fully_shard(outer, mesh=mesh()), own_batch())


def dtensor(compile, device):
    module = parallelize_module(model(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(compile(module), torch.randn(4, 8))


def order(compile, device):
    """Each rank needs the results in another order, and one rank never uses the third."""

    def fn(x, total, first):
        a = collectives.all_reduce(x * 2 + 1, "sum", dist.group.WORLD)
        b = collectives.all_reduce(x.sin() + 1, "max", dist.group.WORLD)
        c = collectives.all_reduce(x.cos() + 1, "sum", dist.group.WORLD)
        parts = total.new_empty(8, 8)
        dist.all_gather_into_tensor(parts, x * 3 + 1)
        dist.all_reduce(total.add_(x))
        return (
            ((a + 1) @ x.t(), b * 2 + c, parts * 2 + 1) if first else (parts * 3 + 1, (b + 1) @ x.t(), a - 1)
        )

    compiled, total = compile(fn), torch.zeros(4, 8)
    return [compiled(own_batch(), total, dist.get_rank() == 0) for _ in range(2)], total


CASES = {case.__name__: case for case in (ddp, fsdp, dtensor, order)}


def verdict(case, options):
    torch.compiler.reset()
    try:
        built = assert_plays_alike(case, "cpu", backend=backend, options=options)
    except Exception:
        return {"error": traceback.format_exc()}
    commands = [command for plan in built.plans for command in plan.program.commands]
    calls = [each.origin.op for each in commands if isinstance(each, Call) and "c10d" in str(each.target)]
    collectives = [name for name in calls if name.startswith("all_")]
    return {
        "error": None,
        "graphs": len(built.plans),
        "kernels": len(built.kernels),
        "collectives": collectives,
    }


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    verdicts = {f"{name} {path}": verdict(CASES[name], PATHS[path]) for name in CASES for path in PATHS}
    (folder / f"{rank}.json").write_text(json.dumps(verdicts))
    dist.barrier()
    os._exit(0)  # gloo's threads abort a process if they ask for the GIL while Python is shutting down
