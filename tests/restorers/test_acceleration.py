"""`optimize` changes the speed and the precision, and nothing else."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import attnzoo
import restorers
from restorers import acceleration
from restorers.cuda_graphs import EAGER_CALLS, Graphed

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


def small(device, preset="swinir", **options):
    torch.manual_seed(0)
    depths = {"depths": (1, 1, 1, 1), "refinement_depth": 1} if preset == "restormer" else {}
    net = restorers.build(preset, **{"depths": (2,)} | depths | options).to(device)
    for weight in net.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return net


@torch.no_grad()
def settled(net, image):
    return [net(image) for _ in range(EAGER_CALLS + 2)][-1]


def test_weights_and_copies_are_unaffected(device):
    net, image = small(device), torch.rand(1, 3, 9, 8, device=device)
    names = list(net.state_dict())
    before = settled(restorers.optimize(net), image)
    twin = copy.deepcopy(net)
    nn.init.zeros_(net.first.weight)
    assert list(net.state_dict()) == names
    assert torch.equal(settled(twin, image), before)
    assert not torch.equal(settled(net, image), before)


@pytest.mark.parametrize("self_ensemble", [False, True])
def test_an_optimised_model_is_scored_in_float32(tiny, monkeypatch, self_ensemble):
    monkeypatch.setattr(acceleration, "mixed_precision", lambda _: torch.autocast("cpu"))
    net = restorers.build("swinir-light", **tiny["model"] | {"image_skip": False})
    score = partial(restorers.evaluate, data=tiny["test_data"], self_ensemble=self_ensemble)
    assert score(net).psnr == score(restorers.optimize(net)).psnr


@needs_gpu
@pytest.mark.parametrize("preset", ["swinir", "teaformer", "teaformer-light", "restormer"])
def test_outputs_and_gradients_stay_near_float64(preset, device):
    net, image = small(device, preset), torch.rand(2, 3, 37, 53, device=device)
    exact = copy.deepcopy(net).double()
    wanted = exact(image.double())
    found = settled(restorers.optimize(net), image)
    assert (acceleration.mode(net), found.dtype) == ("graph", torch.float32)
    assert (found - wanted).norm() < 1e-2 * wanted.norm()
    wanted.square().sum().backward()
    net(image).square().sum().backward()
    for (name, a), b in zip(net.named_parameters(), exact.parameters(), strict=True):
        assert (a.grad - b.grad).norm() < 0.15 * b.grad.norm(), name


@needs_gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.first.weight.data.mul_(2),
        lambda net: setattr(net.last, "weight", nn.Parameter(2 * net.last.weight)),
        lambda net: setattr(net.layers()[0].attn, "shift", 3),
        lambda net: vars(net.last).update(padding=(2, 2), dilation=(2, 2)),
        lambda net: setattr(net.layers()[0], "attn", attnzoo.build("sliding", 180).cuda()),
        lambda net: net.layers()[0].attn.proj.register_forward_hook(lambda _, x, y: 9 * y),
    ],
)
@torch.no_grad()
def test_a_graph_is_never_stale(change, device):
    net, image = restorers.optimize(small(device)), torch.rand(1, 3, 16, 16, device=device)
    before = settled(net, image)
    change(net)
    after = net(image)
    assert not torch.equal(after, before)
    with acceleration.mixed_precision(device):
        assert torch.equal(after, type(net).forward(net, image))


@needs_gpu
def test_a_function_that_waits_for_the_host_runs_eagerly(device):
    graphed = Graphed(lambda x: x * x.sum().item())
    results = [graphed(torch.full((1,), value, device=device)).item() for value in range(5)]
    assert (results, graphed.status.mode) == ([0, 1, 4, 9, 16], "eager")


@needs_gpu
def test_a_function_with_several_results_runs_eagerly(device):
    graphed, x = Graphed(lambda x: (x + 1, x + 2)), torch.zeros(1, device=device)
    assert [graphed(x)[1].item() for _ in range(5)] == [2] * 5


@needs_gpu
def test_a_graph_outlives_another(device):
    first, second = (restorers.optimize(small(device, "restormer")) for _ in range(2))
    image = torch.rand(1, 3, 16, 16, device=device)
    wanted = settled(first, image)
    settled(second, image)
    acceleration.release(first)
    torch.cuda.empty_cache()
    assert torch.equal(settled(second, image), wanted)


@needs_gpu
def test_gradients_repeat_bit_for_bit(device):
    net, image = small(device, "teaformer"), torch.rand(2, 3, 40, 56, device=device)
    restorers.optimize(net)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        runs = [torch.autograd.grad(net(image).square().sum(), net.parameters()) for _ in range(2)]
    assert all(map(torch.equal, *runs))
