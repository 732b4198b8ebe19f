"""`python -m benchmarks plan`: fxfuse's launches, bytes and compile time beside Inductor's and the floor."""

from __future__ import annotations

import gc
import hashlib
import importlib.metadata
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import compilation_time_metrics
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import fxfuse
from benchmarks import jobs, workers
from benchmarks.cases import CASES, SET_OF, VARIATIONS, Case
from benchmarks.models import Model
from benchmarks.targets import TARGETS, is_library_call
from fxfuse import cache
from fxfuse.tools.compare.caches import caches_in
from fxfuse.tools.compare.tables import Table, duration, size
from fxfuse.tools.compare.timing import cause
from fxfuse.tools.files import write_whole

HERE = Path(__file__).parent
BASELINE = HERE / "baseline.json"
SAME_BYTES = 1.01  # the two compilers' counts differ by this much for one plan, in partial sums and the like
MOST_SECONDS = 300  # for one of Inductor's plans, whose time is exponential in some programs
# Padding trades bytes for a matmul's speed, which a plan doesn't show. Inductor's is off in its plan too.
OPTIONS = {"on_error": "raise", "disable": ["pad_matmul"]}
Counts = dict[str, Any]  # launches, bytes, peak, seconds, all_seconds and eager_calls; or error


def fxfuse_plan(case: Case) -> Counts:
    fn, args = case.make("meta")
    with tempfile.TemporaryDirectory() as folder, caches_in(Path(folder)):
        before = _dynamo_seconds()
        try:
            report = fxfuse.explain(fn, args, backward=case.train, options=OPTIONS)
        except Exception as error:
            return {"error": cause(error)}
    return {
        "launches": report.launches,
        "bytes": int(report.bytes_moved),
        "peak": int(report.peak_bytes),
        "seconds": report.seconds,
        "all_seconds": _dynamo_seconds() - before,
        "eager_calls": [str(call.op) for call in report.eager_calls],
    }


def _dynamo_seconds() -> float:
    """Spent compiling so far. A clock around `explain` would also count its eager run."""
    return sum(compilation_time_metrics.get("_compile.compile_inner", ()))


def from_inductor(worker: str, names: Sequence[str], fresh: bool) -> dict[str, Counts]:
    """What that module finds for each case, in a process with a mocked H100."""
    files = {name: cache.folder() / worker / f"{name}-{_key(worker, CASES[name])}.json" for name in names}
    for file in files.values() if fresh else ():
        file.unlink(missing_ok=True)
    return workers.run(
        f"benchmarks.{worker}", files, environment={"CUDA_VISIBLE_DEVICES": ""}, most_seconds=MOST_SECONDS
    )


def _key(worker: str, case: Case) -> str:
    """Of all that Inductor's plan depends on."""
    sources = [f"{worker}.py", "inductor_plan.py", "inductor_wrappers.py", "mock_h100.py", "sectors.py"]
    facts = [torch.__version__, torch.backends.opt_einsum.is_available()]
    if isinstance(case, Model):
        sources += ["models.py", "dropout_models.py", "families.py", "unet.py"]
        facts += map(importlib.metadata.version, ("transformers", "timm"))
    else:
        sources += ["layers.py", "patterns.py"] + ["jobs.py"] * (case.fn.__module__ == jobs.__name__)
        layout = lambda x: (x.shape, x.stride(), x.dtype, x.requires_grad, x.dynamic)
        facts += [case.fn.__name__, tree_map_only(torch.Tensor, layout, case.inputs)]
    return hashlib.sha256(
        repr([facts, [(HERE / name).read_bytes() for name in sources]]).encode()
    ).hexdigest()[:16]


@dataclass(frozen=True)
class Row:
    name: str
    floor: int | None
    ours: Counts
    theirs: Counts  # empty if Inductor was not asked

    def traffic(self, counts: Counts) -> str | None:
        if "bytes" not in counts:
            return None
        return f"{counts['bytes'] / self.floor:.2f}" if self.floor else size(counts["bytes"])

    def gain(self, key: str) -> float | None:
        """Inductor's figure over fxfuse's."""
        return self.theirs[key] / self.ours[key] if self.theirs.get(key) and self.ours.get(key) else None

    def shortfalls(self) -> list[str]:
        """Against the target if there is one, and else against Inductor."""
        if "error" in self.ours:
            return ["error"]
        if self.name not in TARGETS:
            worse = {
                "launches": (self.gain("launches") or 1) < 1,
                "bytes": (self.gain("bytes") or 1) * SAME_BYTES < 1,
            }
            is_model = isinstance(CASES[self.name], Model)
            worse["memory"] = is_model and (self.gain("peak") or 1) * SAME_BYTES < 1
            return [what for what, is_worse in worse.items() if is_worse]
        launches, traffic = TARGETS[self.name]
        rounded = float(f"{self.ours['bytes'] / self.floor:.3g}")  # as the targets are
        worse = {"launches": self.ours["launches"] > launches, "bytes": rounded > traffic}
        worse |= {f"eager {op}": True for op in self.ours["eager_calls"] if not is_library_call(op)}
        return [what for what, is_worse in worse.items() if is_worse]

    def verdict(self) -> str | None:
        shortfalls = ", ".join(self.shortfalls()[:3])
        if self.name in TARGETS:
            return f"MISSED: {shortfalls}" if shortfalls else "met"
        return f"WORSE: {shortfalls}" if shortfalls else "no worse" if "bytes" in self.theirs else None


def rows_for(names: Sequence[str], *, quick: bool, fresh: bool) -> list[Row]:
    theirs = {} if quick else from_inductor("inductor_plan", names, fresh)
    fxfuse_plan(CASES["bias_gelu_train@small"])  # so that no case is charged for imports
    gc.freeze()  # or for a collection that walks them, as in Inductor's process
    bar = tqdm(names, desc="fxfuse", leave=False, smoothing=0)
    return [Row(name, CASES[name].floor(), fxfuse_plan(CASES[name]), theirs.get(name, {})) for name in bar]


def tables(rows: list[Row], brief: bool) -> Iterator[Table]:
    """With `brief`, a variation has a row only if it is worse than Inductor."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        is_apart = SET_OF[row.name] in ("models", "dropout", "families", "patterns", *VARIATIONS)
        groups.setdefault(SET_OF[row.name] if is_apart else "workloads", []).append(row)
    varied = [row for row in rows if SET_OF[row.name] in VARIATIONS and (row.shortfalls() or not brief)]
    for title, members in [
        ("Workloads", groups.get("workloads")),
        ("Models", groups.get("models")),
        ("Models with dropout", groups.get("dropout")),
        ("Further families in training", groups.get("families")),
        ("Patterns", groups.get("patterns")),
        ("Variations that are worse than Inductor" if brief else "Variations", varied),
    ]:
        if members:
            yield _cases(
                title, sorted(members, key=lambda row: (not row.shortfalls(), row.gain("bytes") or 1))
            )
    if any(row.theirs for row in rows):
        yield _means(groups)


def _cases(title: str, rows: list[Row]) -> Table:
    def pair(show: Callable[[Row, Counts], Any]) -> Callable[[Row], str]:
        return lambda r: " / ".join(str(show(r, side) or "-") for side in (r.ours, r.theirs) if side)

    return Table.of(title + ": fxfuse / Inductor" * any(row.theirs for row in rows), rows, {
        "case": lambda r: r.name,
        "launches": pair(lambda _, side: side.get("launches")),
        "traffic": pair(Row.traffic),
        "peak memory": pair(lambda _, side: size(side.get("peak"))),
        "graph to source": pair(lambda _, side: duration(side.get("seconds"))),
        "target": lambda r: "{}, {:.2f}".format(*TARGETS[r.name]) if r.name in TARGETS else None,
        "verdict": Row.verdict,
    })  # fmt: skip


def _means(groups: dict[str, list[Row]]) -> Table:
    def mean(group: str, key: str) -> str | None:
        gains = [gain for row in groups[group] if (gain := row.gain(key))]
        return f"{statistics.geometric_mean(gains):.2f}x ({min(gains):.2f}x)" if gains else None

    def share(group: str, side: str) -> str:
        plans = [counts for row in groups[group] if "seconds" in (counts := getattr(row, side))]
        whole = sum(counts["all_seconds"] for counts in plans)
        return f"{1 - sum(counts['seconds'] for counts in plans) / whole:.0%}" if plans else "-"

    title = "Inductor's figures over fxfuse's, as geometric means (and the worst case)"
    return Table.of(title, list(groups), {
        "set": lambda g: g,
        "cases": lambda g: len(groups[g]),
        "short": lambda g: sum(bool(row.shortfalls()) for row in groups[g]),
        "launches": lambda g: mean(g, "launches"),
        "bytes": lambda g: mean(g, "bytes"),
        "peak memory": lambda g: mean(g, "peak"),
        "graph to source": lambda g: mean(g, "seconds"),
        "with tracing": lambda g: mean(g, "all_seconds"),
        "tracing's share": lambda g: f"{share(g, 'ours')} / {share(g, 'theirs')}",
    })  # fmt: skip


def read_baseline(path: Path) -> dict[str, Counts]:
    return json.loads(path.read_bytes())


def write_baseline(path: Path, rows: list[Row]) -> None:
    """Cases that were not planned keep their figures."""
    baseline = read_baseline(path) if path.exists() else {}
    baseline |= {
        r.name: {key: r.ours[key] for key in ("launches", "bytes")} for r in rows if "error" not in r.ours
    }
    lines = [f" {json.dumps(name)}: {json.dumps(baseline[name])}" for name in CASES if name in baseline]
    write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def failures(rows: list[Row], baseline: dict[str, Counts]) -> Iterator[str]:
    for row in rows:
        if "error" in row.ours:
            yield f"{row.name}: {row.ours['error']}"
        elif row.name not in baseline:
            yield f"{row.name} has no baseline: add it with --update"
        else:
            for key, before in baseline[row.name].items():
                if row.ours[key] > before:
                    yield f"{row.name} got worse: {row.ours[key]:,} {key}, up from {before:,}"
