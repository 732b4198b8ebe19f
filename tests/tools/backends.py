"""Backends with a known fault or cost, and a quick way to compare them."""

import time

import torch

import fxfuse


def altered(change, when=lambda: True):
    """A backend that applies `change` to the first result of each graph."""

    def backend(gm, inputs):
        def run(*args):
            first, *rest = gm(*args)
            return change(first) if when() else first, *rest

        return run

    return {"backend": backend}


def slowed(seconds):
    return altered(lambda x: (time.sleep(seconds), x)[1])


def replaced(fn):
    """A backend that runs `fn` on the graph's inputs, in place of the graph."""
    return {"backend": lambda gm, inputs: lambda *args: (fn(*args),)}


PLAIN = {"backend": "eager"}


def compare(fn, args, backends, **keywords):
    settings = {"budget": 0, "warm": False, "progress": False} | keywords
    return fxfuse.compare(fn, args, backends=backends, **settings)


def randn(*shape, **keywords):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), **keywords)
