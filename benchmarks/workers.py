"""Runs cases in a child process, so that a crash or a hang costs one case and not the run."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
POLL_SECONDS = 0.2


def run(
    module: str,
    files: Mapping[str, Path],
    *,
    settings: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] | None = None,
    deadline: float = math.inf,
    most_seconds: float = math.inf,
) -> dict[str, dict[str, Any]]:
    """Has `module` write each case's file, unless it exists, and reads them all.

    A case that failed or took over `most_seconds` has `{"error": why}`. Those that were not reached by
    the `deadline`, a time of `time.monotonic`, are left out.
    """
    errors: dict[str, str] = {}
    waiting = lambda: [name for name, file in files.items() if name not in errors and not file.exists()]
    with tqdm(total=len(waiting()), disable=not waiting(), leave=False, smoothing=0) as bar:
        while waiting() and time.monotonic() < deadline:
            job = json.dumps(
                {"files": {name: str(files[name].resolve()) for name in waiting()}, **(settings or {})}
            )
            with _child(module, job, environment or {}) as child:
                current, since = waiting()[0], time.monotonic()
                while child.poll() is None and time.monotonic() < min(deadline, since + most_seconds):
                    time.sleep(POLL_SECONDS)
                    if (left := waiting()) and left[0] != current:
                        current, since = left[0], time.monotonic()
                        bar.set_description_str(current, refresh=False)
                        bar.update(bar.total - len(left) - bar.n)
                if child.returncode and waiting():
                    errors[waiting()[0]] = f"its process ended with status {child.returncode}"
                elif child.returncode is None and time.monotonic() < deadline:
                    errors[current] = f"it took over {most_seconds:.0f} s"
    found = {name: {"error": error} for name, error in errors.items()}
    for name, file in files.items():
        if file.exists():
            found[name] = json.loads(file.read_bytes())
            if "error" in found[name]:
                file.unlink()  # so that the next run tries it again
    return {name: found[name] for name in files if name in found}


@contextlib.contextmanager
def _child(module: str, job: str, environment: Mapping[str, str]) -> Any:
    # Its output goes to stderr, so that stdout has only the tables.
    keywords = {"cwd": ROOT, "env": os.environ | environment, "stdout": 2, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", module], stdin=subprocess.PIPE, **keywords) as child:
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(job.encode())
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its compile workers


def serve(
    work: Callable[..., dict[str, Any]], restart: Callable[[dict[str, Any]], bool] = lambda _: False
) -> None:
    """The child's side. It ends early, to be started afresh, after a result that `restart` is true of."""
    job = json.load(sys.stdin)
    gc.freeze()  # so that no case is charged for a collection that walks the imported modules
    for name, path in job.pop("files").items():
        try:
            result = work(name, **job)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        partial = Path(f"{path}.{os.getpid()}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(result))
        partial.replace(path)
        if restart(result):
            return
