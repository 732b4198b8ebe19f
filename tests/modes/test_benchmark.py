import torch

from benchmarks import modes as benchmark


def test_both_sides_of_each_case_are_the_same_function():
    for name, case in benchmark.CASES.items():
        args = [torch.randn(shape, device="meta" if "large" in name else "cpu") for shape in case.shapes]
        torch.testing.assert_close(case.ours(*args), case.plain(*args), msg=name)


def test_a_case_is_timed_and_held_to_its_target(monkeypatch):
    monkeypatch.setattr(benchmark, "BUDGET", 0)
    result = benchmark.measure("permute2.host", "cpu", "float32", compiled=True)
    assert not result["faults"] and benchmark.row("permute2.host", result)["over eager"] > 0
    on_a_gpu = result | {"gpu": {"modes": 1e-4, "eager": 3e-4}, "copy": 0.8}
    assert benchmark.row("permute2.large", on_a_gpu)["target"] == "copy MISSED"
    assert benchmark.row("outer.large", on_a_gpu)["target"] == "speedup met"
