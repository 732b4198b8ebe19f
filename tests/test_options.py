import pytest
import torch

from fxfuse.options import MODES, Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"numeric": "fast"},
            "unknown option 'numeric'; did you mean 'numerics'.*Valid: fuse, fusion_threshold",
        ),
        ({"numerics": "quick"}, "'quick'.*Valid: eager, fast"),
        ({"memory": None}, "Valid: reuse, naive, arena"),
        ({"fuse": 1}, "'fuse' must be True or False, not 1"),
        ({"fusion_threshold": 0}, "'fusion_threshold' must be an integer from 1"),
        ({"fusion_threshold": True}, "'fusion_threshold' must be an integer from 1"),
        ({"max_rewrites": -1}, "'max_rewrites' must be None or an integer from 0"),
        ({"disable": "square"}, "'disable' must be a list"),
        ({"disable": [3]}, "'disable' must be names"),
        (["fuse"], "options must be a dict"),
    ],
)
def test_a_bad_option_is_named_with_the_valid_ones(options, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(options)


def test_errors_reach_the_caller_of_torch_compile():
    with pytest.raises(Exception, match="did you mean 'interpret'"):
        torch.compile(torch.sin, backend="fxfuse", options={"interpert": True})(torch.ones(2))
    with pytest.raises(Exception, match=r"unknown mode 'fastest'.*reduce-overhead"):
        torch.compile(torch.cos, backend="fxfuse", mode="fastest")(torch.ones(2))


def test_every_mode_of_inductor_is_a_preset():
    assert set(torch._inductor.list_mode_options()) <= set(MODES)
    assert Options.parse(mode="max-autotune") == Options(cudagraphs=True, autotune=True)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_runs(mode):
    x = torch.randn(5)
    assert torch.equal(torch.compile(lambda x: x * 2 + 1, backend="fxfuse", mode=mode)(x), x * 2 + 1)
