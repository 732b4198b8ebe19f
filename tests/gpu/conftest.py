from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from tabulate import tabulate

HERE = Path(__file__).parent
WORKERS = 8  # compiling is most of the time, and the GPU has memory for this many at once
collect_ignore = [] if torch.cuda.is_available() else ["suites"]


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    """By default cuDNN rounds float32 operands to TF32, which makes much of a last bit's difference."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """`pytest tests/gpu` runs in parallel by itself."""
    unset = config.pluginmanager.hasplugin("xdist") and config.option.numprocesses is None
    if unset and torch.cuda.is_available() and not hasattr(config, "workerinput"):
        config.option.numprocesses, config.option.maxprocesses = "auto", WORKERS
    return (yield)


def pytest_collection_modifyitems(config, items):
    """A GPU's machine may have no network, so pretrained models run here only with `-m pretrained`."""
    downloads = "pretrained" in config.option.markexpr
    again = lambda item: item.path.is_relative_to(HERE / "suites")
    wanted = lambda item: (
        "device" in item.fixturenames and (downloads or not item.get_closest_marker("pretrained"))
    )
    items[:] = [item for item in items if not again(item) or wanted(item)]


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """One row for each file, last of all."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    outcomes, counts = ("passed", "failed", "error", "skipped"), defaultdict(Counter)
    for outcome in outcomes if reporter and torch.cuda.is_available() else ():
        for report in reporter.stats.get(outcome, ()):
            counts[Path(report.nodeid.partition("::")[0]).stem][outcome] += 1
    if counts:
        rows = [(name, *(counts[name][outcome] for outcome in outcomes)) for name in sorted(counts)]
        reporter.write_line(tabulate(rows, [torch.cuda.get_device_name(), *outcomes]))
