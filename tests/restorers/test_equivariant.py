"""The equivariant restorer: its symmetry, whatever its weights, and its life as a model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnzoo
import restorers
from attnzoo.symmetry import Transform, equivariance_error, relative_error
from restorers.models.tying import untied
from restorers.training.initial import InitialWeights
from restorers.training.recomputing import recompute_layers

MOVES = [Transform(turns=turns, flip=flip) for turns in range(4) for flip in (False, True)][1:]
SMALL = {"dim": 16, "depths": [1, 1], "attention": {"name": "sliding", "window_size": 5}}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@torch.no_grad()
def randomised(preset="equivariant", **options):
    net = restorers.build(preset, **SMALL | options).double()
    for weight in net.parameters():
        weight.normal_(std=0.3)
    return net


def worst_error(net, size=(7, 10)):
    image = torch.rand(1, net.in_channels, *size, dtype=torch.float64)
    return max(equivariance_error(net, image, move, axes=(2, 3)) for move in MOVES)


@pytest.mark.parametrize(
    "options",
    [
        *({"scale": scale} for scale in (1, 2, 3, 4)),
        {"scale": 1, "in_channels": 1},
        *({"dim": 48, "num_heads": heads} for heads in (1, 2, 3, 6, 8, 12, 16, 24, None)),
        {"upsampler": "classical", "scale": 3, "image_skip": False},
        {"upsampler": "classical", "scale": 4},
        {"upsampler": "nearest", "scale": 2},
        {"feed_forward": "gated", "bottleneck": True, "dim": 32},
        {"attention": "sliding"},
        {"attention": {"name": "sliding", "window_size": 3, "dilation": 2}},
        {"attention": {"name": "sliding", "rel_pos_bias": False}},
        {"attention": {"name": "global", "position": "none"}},
        {"attention": {"name": "tea", "adaptive": False}},
        {"attention": ["downsampled", "channel"]},
    ],
    ids=str,
)
def test_it_commutes_with_all_eight(options):
    assert worst_error(randomised(**options)) < 1e-10


@pytest.mark.parametrize("size", [(1, 1), (1, 6), (2, 3), (19, 36)])
def test_at_any_size(size):
    assert worst_error(randomised(scale=3), size) < 1e-10


def test_the_same_backbone_untied_does_not():
    assert worst_error(randomised("swinir-light", num_heads=4)) > 1e-2


def test_it_is_swinir_with_some_weights_equal():
    net, plain = randomised(), randomised("swinir-light", num_heads=4, image_skip=True)
    plain.load_state_dict(untied(net).state_dict())
    image = torch.rand(2, 3, 6, 9, dtype=torch.float64)
    assert relative_error(net(image), plain(image)) < 1e-12
    assert net.macs(6, 9) == plain.macs(6, 9)
    counts = [sum(x.numel() for x in model.parameters()) for model in (net, plain)]
    assert 7.5 < counts[1] / counts[0] <= 8


def test_its_gradients_are_true():
    net, image = randomised(dim=8, scale=2), torch.rand(1, 3, 3, 4, dtype=torch.float64)
    names, weights = zip(*net.named_parameters(), strict=True)

    def restored(*values):
        return torch.func.functional_call(net, dict(zip(names, values, strict=True)), image)

    assert torch.autograd.gradcheck(restored, weights, fast_mode=True)


def test_it_runs_on_the_fused_operators(monkeypatch):
    net, image = randomised().float(), torch.rand(1, 3, 6, 9)
    with attnzoo.use_backend("reference"):
        wanted = net(image)
    monkeypatch.delattr(torch.nn.Linear, "forward")
    assert relative_error(net(image), wanted) < 1e-5


def test_no_weight_is_ever_stale(tmp_path):
    net, image = randomised().float(), torch.rand(1, 3, 6, 9)
    with torch.inference_mode():
        before = net(image)
    net(image).square().mean().backward()
    assert all(weight.grad.any() for weight in net.parameters())
    torch.optim.Adam(net.parameters(), 1e-2).step()
    copied = restorers.optimize(copy.deepcopy(net))
    restorers.save(net, tmp_path / "m.safetensors")
    after = net(image)
    assert relative_error(after, before) > 1e-3
    net.first.weight.data.zero_()
    assert relative_error(net(image), after) > 1e-3
    net.load_state_dict(copied.state_dict())
    for same in (net, copied, restorers.load(tmp_path / "m.safetensors")):
        torch.testing.assert_close(same(image), after)
    assert worst_error(net.double()) < 1e-10


def test_it_compiles_as_one_graph():
    net, image = randomised(depths=[1]).float(), torch.rand(1, 3, 6, 9)
    # Torch 2.11 can't trace the copying of a module's attributes, and breaks the graph there.
    compiled = torch.compile(net, fullgraph=torch.__version__ >= "2.12", backend="eager")
    torch.testing.assert_close(compiled(image), net(image), atol=1e-4, rtol=1e-4)


def test_its_layers_can_be_recomputed():
    net, image = randomised(), torch.rand(1, 3, 6, 9, dtype=torch.float64)
    wanted = torch.autograd.grad(net(image).sum(), list(net.parameters()))
    recompute_layers(net)
    found = torch.autograd.grad(net(image).sum(), list(net.parameters()))
    torch.testing.assert_close(found, wanted)


def test_threads_may_share_it():
    net, image = randomised(), torch.rand(1, 3, 6, 9, dtype=torch.float64)
    with ThreadPoolExecutor(4) as pool:
        wanted = net(image)
        assert all(torch.equal(found, wanted) for found in pool.map(net, [image] * 12))


BREAKERS = ["window", "adaptive", "tea", "global"]


@pytest.mark.parametrize("name", BREAKERS)
def test_a_block_that_breaks_the_symmetry_is_refused(name, tmp_path):
    net, message = randomised(), f"{name} .*would break the symmetry"
    blocks = [layer.attn for layer in net.layers()]
    restorers.save(net, tmp_path / "m.safetensors")
    for attempt in (
        lambda: randomised(attention=["sliding", name]),
        lambda: attnzoo.swap(net, name),
        lambda: InitialWeights(str(tmp_path / "m.safetensors"), {"attention": name}, ()).build(),
        lambda: setattr(net.layers()[0], "attn", attnzoo.build(name, 16)),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert [layer.attn for layer in net.layers()] == blocks


def test_a_swap_keeps_the_weights_and_the_symmetry(tmp_path):
    net, image = randomised(), torch.rand(1, 3, 6, 9, dtype=torch.float64)
    wanted = net(image)
    attnzoo.swap(net, "tea", adaptive=False, window_size=5)
    assert relative_error(net(image), wanted) < 1e-12
    assert all(weight.requires_grad for weight in net.parameters())
    attnzoo.swap(net, "sliding", window_size=7, num_heads=8)
    assert worst_error(net) < 1e-10
    restorers.save(net.float(), tmp_path / "m.safetensors")
    loaded = restorers.load(tmp_path / "m.safetensors")
    torch.testing.assert_close(loaded(image.float()), net(image.float()))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dim": 60}, "multiples of 8, but dim is 60"), ({"mlp_ratio": 1.25}, "fc1 is 20 wide")],
)
def test_a_width_that_it_cannot_have_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        randomised(**options)
