import copy
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import attnzoo
import restorers
from restorers.models.checkpoint import read_checkpoint
from restorers.models.limits import swap_within_limits, within_limits
from restorers.models.weight_files import count

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

TOO_LARGE = [
    ("swinir-light", {"dim": 7998}, "1,000,000,000 weights"),
    ("swinir-light", {"mlp_ratio": 1e6}, "1,000,000,000 weights"),
    ("swinir-light", {"in_channels": 10**9}, "limit of 4,096"),
    ("swinir", {"dim": 1200, "depths": [30] * 30}, "1,000,000,000 weights"),
    ("equivariant", {"dim": 4000}, "1,000,000,000 weights"),
    ("restormer", {"depths": [0] * 40, "num_heads": [1] * 40}, "1,000,000,000 weights"),
    ("swinir-light", {"depths": [10**9]}, "1,000 layers"),
    ("restormer", {"refinement_depth": 10**9}, "1,000 layers"),
    ("swinir-light", {"scale": 2**20, "upsampler": "nearest"}, "limit of 64"),
]
HUGE_BLOCK = {"name": "tea", "offset_kernel": 9999}
CAPPED = """
import json, resource, sys, restorers, spandrel
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
for first, options in json.loads(sys.argv[1]):
    try:
        (restorers.load if "." in first else restorers.build)(first, **options)
    except ValueError as error:
        print(error)
"""


def edited(source, target, change):
    header, tensors = read_checkpoint(source)
    change(header["model"])
    safetensors.torch.save_file(tensors, target, {"attnzoo": json.dumps(header)})
    return str(target)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_model_too_large_is_refused_within_two_gigabytes(tmp_path):
    from spandrel.architectures.HAT import HAT

    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "hat.safetensors"
    restorers.save(restorers.build("swinir-light", depths=[6]), ours)
    state = HAT(embed_dim=30, depths=[2], num_heads=[2], window_size=4, upscale=2).state_dict()
    torch.save(state, tmp_path / "hat.pth")
    restorers.save(restorers.load(tmp_path / "hat.pth"), theirs)
    torch.save(state | {"conv_first.weight": torch.ones(7998, 3, 3, 3)}, tmp_path / "wide.pth")
    repeated = torch.ones(1).expand(3 * 10**7, 3, 3, 3)
    torch.save(state | {"conv_first.weight": repeated}, tmp_path / "repeated.pth")
    swapped = {"layers": ["layers.0.residual_group.blocks.0.attn.block"], "attention": [HUGE_BLOCK]}
    files = [
        edited(ours, tmp_path / "a.safetensors", lambda x: x.update(dim=7998)),
        edited(ours, tmp_path / "b.safetensors", lambda x: x.update(dim=3000)),
        edited(theirs, tmp_path / "c.safetensors", lambda x: x["settings"].update(embed_dim=7998)),
        edited(theirs, tmp_path / "d.safetensors", lambda x: x["settings"].update(window_size=150)),
        edited(theirs, tmp_path / "e.safetensors", lambda x: x.update(swapped)),
        str(tmp_path / "wide.pth"),
        str(tmp_path / "repeated.pth"),
    ]
    cases = [
        *TOO_LARGE,
        *((file, {}, "far larger than its") for file in files),
        (str(ours), {"dim": 7998}, "far larger than its"),
        (str(tmp_path / "hat.pth"), {"depths": [10**9]}, "limit of 100,000"),
    ]
    command = [sys.executable, "-c", CAPPED, json.dumps([case[:2] for case in cases])]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (*_, wanted) in zip(done.stdout.splitlines(), cases, strict=True):
        assert wanted in line


def test_the_command_line_has_the_same_limit(cli, tiny):
    for command in (
        ("train", "--data", tiny["data"], "--set", "model.dim=8000"),
        ("train", "--init", "tea-tiny-x2", "--attention", "tea:offset_kernel=9999"),
        ("profile", "window", "--dim", 10**6),
        ("diagnose", "window", "--set", "dim=1000000"),
    ):
        result = cli(*command)
        assert result.status == 1 and "limit of 1,000,000,000 weights" in result.err


def test_a_swap_counts_the_model_with_its_new_blocks(monkeypatch):
    net = restorers.build("swinir-light", dim=12, depths=[2])
    plain, modules = copy.deepcopy(net), list(net.modules())
    with pytest.raises(ValueError, match="limit of 1,000,000,000 weights"):
        swap_within_limits(net, **HUGE_BLOCK)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="more than the limit"):
        patch.setattr("restorers.models.limits.MAX_WEIGHTS", count(net.state_dict()) + 100)
        swap_within_limits(net, name="tea")
    assert list(net.modules()) == modules
    for swap, model in ((swap_within_limits, net), (attnzoo.swap, plain)):
        torch.manual_seed(0)
        swap(model, name="tea")
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_many_small_tensors_are_refused(monkeypatch):
    monkeypatch.setattr("restorers.models.limits.MAX_TENSORS", 100)
    with pytest.raises(ValueError, match="limit of 100 tensors"):
        restorers.build("swinir-light")


def test_the_trial_leaves_no_trace_in_the_weights():
    def make():
        return nn.Sequential(nn.Linear(4, 4), attnzoo.build("tea", 8), nn.Embedding(3, 3))

    states = []
    for build in (make, lambda: within_limits(make)):
        torch.manual_seed(0)
        states.append(build().state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_constructor_that_reads_its_weights_is_built_and_still_bounded():
    def make(width):
        first = nn.Linear(2, 2)
        first.largest = first.weight.max().item()
        return nn.Sequential(first, nn.Linear(width, width))

    assert within_limits(lambda: make(2))[0].largest < 1
    with pytest.raises(ValueError, match="limit"):
        within_limits(lambda: make(10**6))
