"""The `fxfuse` command. torch is imported only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fxfuse
from fxfuse.options import Options
from fxfuse.tools.files import keeping_directory

if TYPE_CHECKING:
    from fxfuse.tools.compare.formats import ComparisonReport
    from fxfuse.tools.compare.sweep_formats import SweepReport

DTYPES = ["float32", "bfloat16", "float16", "float64"]
TARGET = (
    "file.py:name or package.module:name, a function that returns (model, args); "
    "hf:NAME or timm:NAME, a model of Hugging Face's transformers or of timm; "
    "or a built-in example: transformer (the default), resnet, bias_gelu, cross_entropy"
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="fxfuse", description="Check, time and inspect the fxfuse backend.")
    top.add_argument("--version", action="version", version=f"fxfuse {fxfuse.__version__}")
    commands = top.add_subparsers(required=True)

    def command(name: str, run: Any, summary: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument("target", nargs="?", default="transformer", metavar="TARGET", help=TARGET)
        sub.add_argument("--backward", action="store_true", help="include the backward pass")
        keyword = "pass this to the target's function, as in batch=8"
        sub.add_argument("--arg", action="append", default=[], metavar="KEY=VALUE", help=keyword)
        sub.add_argument("--device", help="move the model and its inputs here, such as cpu or cuda:1")
        sub.add_argument("--dtype", choices=DTYPES, help="cast the model and its floating-point inputs")
        sub.add_argument("--traceback", action="store_true", help="on an error, show where it came from")
        return sub.add_argument

    add = command("compare", _compare, "check and time backends against eager")
    add("--backends", nargs="+", metavar="NAME[:MODE][:KEY=VALUE]", help="default: eager inductor fxfuse")
    add("--sweep", metavar="KEY=V1,V2,...", help="compare at each value of an argument, as in batch=1,8,64")
    suffixes = ".html, .json, .md or .csv"
    add("-o", "--output", action="append", default=[], type=Path, metavar="FILE", help=suffixes)
    add("--baseline", type=Path, metavar="OLD.json", help="fail if anything is worse than in this report")
    add("--budget", type=float, default=1.0, metavar="SECONDS", help="of steady calls for each arm (1)")
    checks = "on the CPU, also check a GPU's kernels in Triton's interpreter"
    add("--interpret", action=argparse.BooleanOptionalAction, default=False, help=checks)
    add = command("explain", _explain, "show the kernels and eager calls that fxfuse plans")
    add("--cpu", action="store_true", help="plan for this CPU, and not for a GPU")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="such as numerics=fast")
    add("--source", action="store_true", help="also print each kernel's source")
    add("--program", action="store_true", help="also print the commands and their buffers")
    summary = "list the ATen ops that can join a kernel"
    commands.add_parser("ops", help=summary, description=summary).set_defaults(run=_ops, traceback=False)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """0: all is well. 1: a wrong result, a failed arm or a regression. 2: it could not be run."""
    given = parser().parse_args(argv)
    try:
        return given.run(given)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `fxfuse explain --source | head`
        with contextlib.suppress(OSError):
            sys.stdout.close()
        return 141
    except Exception as error:
        if given.traceback:
            raise
        _complain(_summary(error))
        return 2


def _compare(given: argparse.Namespace) -> int:
    named = [name for name in ",".join(given.backends or ["eager,inductor,fxfuse"]).split(",") if name]
    backends = {
        f"{name} #{n}" if (n := named[: i + 1].count(name)) > 1 else name: _arm(name)
        for i, name in enumerate(named)
    }

    keywords, swept = _options(given.arg), given.sweep is not None and _swept(given.sweep)
    if swept and swept[0] in keywords:
        raise ValueError(f"both --arg and --sweep give {swept[0]}")

    from fxfuse.tools.compare import baseline, formats, sweep_formats

    for path in given.output:
        formats.writer_for(path)
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"can't write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")
    old = given.baseline and (sweep_formats if swept else formats).load(given.baseline)
    if given.interpret and not importlib.util.find_spec("triton"):
        raise ValueError("--interpret needs Triton, which is not installed")
    settings = {"backward": given.backward, "budget": given.budget, "interpret": given.interpret}
    with _running(given.target):
        make = _factory(given)
        if swept:
            result = fxfuse.sweep(make, *swept, fixed=keywords, backends=backends, **settings)
        else:
            result = fxfuse.compare(*make(**keywords), backends=backends, **settings)
    comparisons = result.labelled() if swept else {"": result}
    # Inductor needs a C++ compiler on the CPU. Unless it was asked for, going without it is no failure.
    excused = lambda arm: given.backends is None and arm.label == "inductor" and not arm.wrong
    problems = [
        f"{arm.label} is not correct{where and ' at '}{where}"
        for where, comparison in comparisons.items()
        for arm in comparison.arms
        if not (arm.correct or excused(arm))
    ]
    unrun = result.failures() if swept else []
    problems += unrun
    passed = False
    try:
        print(result, flush=True)
        if old:
            regressions = (baseline.sweep_regressions if swept else baseline.regressions)(old, result)
            problems += [f"regression: {line}" for line in regressions]
            if not regressions:
                print(f"Nothing is worse than in {given.baseline}.")
        for problem in problems:
            _complain(problem)
        passed = not problems
    finally:
        saved = [_save(result, path, None if passed else given.baseline) for path in given.output]
    return int(bool(problems)) if all(saved) and not unrun else 2


def _save(result: ComparisonReport | SweepReport, path: Path, protected: Path | None) -> bool:
    """Whether all went well. One report's failure must not cost the others."""
    try:
        if protected and path.exists() and protected.exists() and path.samefile(protected):
            _complain(f"{path} is the baseline, and only a run that passes replaces it")
        else:
            result.save(path)
    except Exception as error:
        _complain(f"can't write {path}: {_summary(error)}")
        return False
    return True


@contextlib.contextmanager
def _running(target: str) -> Iterator[None]:
    """The user's code may neither choose the exit status nor move the paths of the command line."""
    try:
        with keeping_directory():
            yield
    except SystemExit as error:
        raise ValueError(f"{target} called sys.exit({error.code!r}) while it ran") from error


def _explain(given: argparse.Namespace) -> int:
    options = Options.parse(_options(given.option))
    keywords = _options(given.arg)
    with _running(given.target):
        report = fxfuse.explain(
            *_factory(given)(**keywords),
            backward=given.backward,
            options=options,
            target="cpu" if given.cpu else "cuda",
        )
    print(report)
    if given.program:
        print(f"\n{report.program}")
    for source in dict.fromkeys(kernel.source for kernel in report.kernels) if given.source else ():
        print(f"\n{source}")
    sys.stdout.flush()
    return 0


def _ops(given: argparse.Namespace) -> int:
    from fxfuse.tools.op_list import op_list

    print(op_list(), flush=True)
    return 0


def _arm(text: str) -> dict[str, Any]:
    """The torch.compile keywords of `inductor:reduce-overhead` or `fxfuse:numerics=fast:memory=arena`."""
    backend, *parts = text.split(":")
    keywords: dict[str, Any] = {"backend": backend}
    if parts and "=" not in parts[0]:
        keywords["mode"] = parts.pop(0)
    if parts:
        keywords["options"] = _options(parts)
    if backend == "fxfuse":
        options = Options.parse(keywords.get("options"), keywords.get("mode"))
        if len(keywords) == 3:  # torch.compile takes a mode or options, and not both
            changed = {key: value for key, value in vars(options).items() if value != getattr(Options, key)}
            return {"backend": backend, "options": changed}
        return keywords

    import torch

    if backend not in torch.compiler.list_backends(exclude_tags=()):
        valid = ", ".join(["eager", "aot_eager", *dict.fromkeys(["fxfuse", *torch.compiler.list_backends()])])
        raise ValueError(f"unknown backend {backend!r}. Valid: {valid}")
    return keywords


def _options(pairs: Sequence[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"an option is KEY=VALUE, not {pair!r}")
        options[key] = _value(text)
        if key == "disable" and isinstance(options[key], str):
            options[key] = text.split("+")
    return options


def _swept(text: str) -> tuple[str, list[Any]]:
    key, _, values = text.partition("=")
    if not key or not all(values.split(",")):
        raise ValueError(f"a sweep is KEY=V1,V2,..., not {text!r}")
    return key, [_value(each) for each in values.split(",")]


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _factory(given: argparse.Namespace) -> Callable[..., tuple[Any, ...]]:
    import torch

    from fxfuse.tools.loading import factory_of

    try:
        device = given.device and torch.device(given.device)
    except RuntimeError:
        device = None
    if given.device is not None and (not device or device.type not in ("cpu", "cuda", "meta")):
        raise ValueError(f"unknown device {given.device!r}: give cpu, cuda, cuda:N, or for explain meta")
    if device and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {given.device}: torch sees {torch.cuda.device_count()} GPUs")
    return factory_of(given.target, device, given.dtype and getattr(torch, given.dtype), given.backward)


def _summary(error: Exception) -> str:
    from fxfuse.tools.compare.tables import clipped
    from fxfuse.tools.compare.timing import cause
    from fxfuse.tools.libraries import BadTarget

    return clipped(str(error) if type(error) in (ValueError, BadTarget) else cause(error), 500)


def _complain(message: str) -> None:
    from fxfuse.tools.compare.tables import printable

    print(f"fxfuse: {printable(message)}", file=sys.stderr)
