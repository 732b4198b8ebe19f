"""What rewriting costs on large graphs, and what it does for the benchmark models.

    python -m benchmarks.rewriting           # the time, with every rule on
    python -m benchmarks.rewriting models    # which rules fire, and the plan with and without them

Needs no GPU.
"""

import argparse
import re
import time
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from tqdm import tqdm

import fxfuse
from benchmarks.models import MODELS
from fxfuse._compat.rewriting import faking, to_fake
from fxfuse.backends.triton.backend import TritonBackend
from fxfuse.frontend.rewrite import rewrite
from fxfuse.frontend.rewrite.patch import Patch
from fxfuse.frontend.rewrite.record import Recorder
from fxfuse.frontend.rules import steps_for
from fxfuse.options import Options

LAYERS = (150, 600)  # about 5,000 and 20,000 nodes


def layer(x, w):
    """A transformer layer as people write it: a few places where rules fire, and many near misses."""
    h = x.float()
    h = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w[0]
    q, k, v = F.linear(h, w).view(2, 8, 4, 4).transpose(1, 2).chunk(2, -1)[0], h.view(2, 4, 8, 4)[..., :2], h
    k = torch.cat([-k[..., 1:], k[..., :1]], -1) * 0.3 + k
    h = (q @ k.mT / 3).softmax(-1) @ v.view(2, 4, 8, 4)
    return x + F.gelu(h.reshape(x.shape) @ w + w[1])


def stacked(layers):
    """A graph with example values, as Dynamo would give, recorded in a fraction of Dynamo's time."""
    graph = fx.Graph()
    x, w = to_fake([torch.empty(shape, dtype=torch.bfloat16) for shape in ((2, 8, 16), (16, 16))])
    for name, value in {"x": x, "w": w}.items():
        graph.placeholder(name).meta["example_value"] = value
    with faking(x), Recorder(graph, list(graph.nodes)) as recorder:
        for _ in range(layers):
            x = layer(x, w)
    graph.output((recorder.node_of(x),))
    return _LazyGraphModule({}, graph)  # Dynamo's kind, which writes its Python source only when called


def measure(layers):
    """Nodes, firings, and seconds of CPU time outside and inside replacements."""
    replacing = 0.0

    def timed(method):
        def run(patch):
            nonlocal replacing
            start = time.process_time()
            try:
                return method(patch)
            finally:
                replacing += time.process_time() - start

        return run

    gm, target = stacked(layers), TritonBackend(torch.device("cpu"), like_cuda=True, fast=True)
    nodes = len(gm.graph.nodes)
    with mock.patch.multiple(Patch, build=timed(Patch.build), commit=timed(Patch.commit)):
        start = time.process_time()
        fired = rewrite(gm, steps_for(Options(numerics="fast")), Options(numerics="fast"), target)
        seconds = time.process_time() - start
    return nodes, len(fired), seconds - replacing, replacing


def savings(name):
    model = MODELS[name]
    module, args = model.make("meta")
    on = fxfuse.explain(module, args, backward=model.train)
    off = (
        fxfuse.explain(module, args, backward=model.train, options={"max_rewrites": 0}) if on.rewrites else on
    )
    fired = ", ".join(f"{rule} x{count}" for rule, count in Counter(on.rewrites).items())
    return [name, fired or "none", off.launches - on.launches, (off.bytes_moved - on.bytes_moved) / 1e6]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", nargs="?", choices=["time", "models"], default="time")
    parser.add_argument("-k", default="_b1(_train)?$", help="only the models whose name matches this")
    args = parser.parse_args()
    if args.what == "time":
        measure(1)  # imports and first calls
        headers = ["nodes", "firings", "walking and matching, s", "replacements, s"]
        print(tabulate(map(measure, tqdm(LAYERS)), headers, floatfmt=".2f"))
    else:
        names = [name for name in MODELS if re.search(args.k, name)]
        print(
            tabulate(
                map(savings, tqdm(names)), ["model", "rules", "launches saved", "MB saved"], floatfmt=".1f"
            )
        )


if __name__ == "__main__":
    main()
