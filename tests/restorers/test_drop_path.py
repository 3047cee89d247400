import pytest
import torch

import attnzoo
import restorers
from attnzoo.testing import perturb
from tests.restorers.runs import call_before_step, crash, same_weights

SWINIR = {"dim": 8, "depths": [2, 1], "num_heads": 2, "scale": 1}
UNET = {"dim": 8, "depths": [1, 1], "num_heads": [1, 2], "refinement_depth": 2}


@pytest.mark.parametrize(
    ("preset", "sizes"), [("swinir-light", SWINIR), ("equivariant", SWINIR), ("restormer", UNET)]
)
def test_the_rate_rises_over_the_layers_and_is_saved(preset, sizes, tmp_path):
    restorers.save(restorers.build(preset, drop_path=0.4, **sizes), tmp_path / "m.safetensors")
    net, rates = restorers.load(tmp_path / "m.safetensors"), []
    for layer in net.layers():
        layer.register_forward_hook(lambda layer, *_: rates.append(layer.drop_path))
    state = torch.get_rng_state()
    net(torch.ones(1, 3, 4, 4))
    assert rates == pytest.approx(torch.linspace(0, 0.4, len(net.layers())).tolist())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_layer_drops_as_timms_drop_path_does(backend):
    drop = pytest.importorskip("timm.layers").DropPath(0.4)
    torch.manual_seed(0)
    layer = perturb(restorers.build("swinir-light", drop_path=0.4, **SWINIR)).layers()[-1]
    x = torch.randn(16, 4, 5, 8, requires_grad=True)

    def theirs(x):
        x = x + drop(layer.attn(layer.norm1(x)))
        return x + drop(layer.feed_forward(layer.norm2(x)))

    def results(call):
        torch.manual_seed(1)
        with attnzoo.use_backend(backend):
            y = call(x)
        return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    torch.testing.assert_close(results(layer), results(theirs), atol=1e-4, rtol=1e-4)


def test_a_run_that_drops_resumes_exactly(tiny, tmp_path, monkeypatch):
    attention = [{"name": "category", "proj_drop": 0.2}, "rectangle"]
    config = tiny | {"model": tiny["model"] | {"drop_path": 0.5, "attention": attention}}
    whole = restorers.train(config, tmp_path / "whole", device="cpu")
    call_before_step(3, crash, monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="power cut"):
        restorers.train(config, tmp_path / "out", device="cpu", checkpoint_minutes=1e-9)
    assert same_weights(restorers.train(config, tmp_path / "out", device="cpu").net, whole.net)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="drop_path must be a number from 0 to below 1, not 1"):
        restorers.build("swinir-light", drop_path=1, **SWINIR)
    with pytest.raises(ValueError, match="qk_norm would break the symmetry"):
        restorers.build("equivariant", attention={"name": "sliding", "qk_norm": True}, **SWINIR)
