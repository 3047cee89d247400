"""`accelerate`, against the hosts' own code."""

import copy
import io

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.symmetry import relative_error
from tests.attnzoo.host_models import HOSTS, host, image

VARIANTS = [
    ("SwinIR", {"img_size": 14, "window_size": 7, "qkv_bias": False, "qk_scale": 0.2}, (7, 21)),
    ("SwinIR", {"img_size": 4}, None),  # too small a training size turns the shift off
    ("SwinIR", {"start_unshuffle": 2, "upsampler": "pixelshuffle"}, (16, 32)),
    ("SRFormer", {"window_size": 6, "img_size": 18}, None),  # an odd shift, as with the paper's 22
    ("Restormer", {"bias": True, "LayerNorm_type": "BiasFree"}, None),
    ("Uformer", {"modulator": False, "token_mlp": "mlp"}, None),
    ("timm", {"img_size": (32, 48)}, (32, 48)),
    ("timm", {"img_size": (12, 44)}, (12, 44)),  # a rectangle, shifted along one axis
    ("timm", {"strict_img_size": False}, (36, 12)),
    ("timm", {"window_size": (3, 5), "always_partition": True}, None),
]


def pair(name, **options):
    original = host(name, **options)
    net = copy.deepcopy(original)
    report = attnzoo.accelerate(net)
    assert report.accelerated and not report.skipped, report
    return original, net


def first_layers(net):
    return net.layers[0].residual_group.blocks


def attention_calls(net, x):
    with attnzoo.explain_backends() as choices:
        net(x)
    return sum(choice.operator == "box_attention" for choice in choices)


def results(net, x):
    """The output, the input's gradient and all the weights' as one. DropPath draws the same."""
    torch.manual_seed(1)
    y, weights = net(x.requires_grad_()), list(net.parameters())
    loss = (y * torch.randn(y.shape, dtype=torch.float32)).sum()
    dx, *grads = torch.autograd.grad(loss, [x, *weights], materialize_grads=True)
    return y, dx, torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("name", HOSTS)
def test_every_host_keeps_its_output_gradients_and_weights_in_float32(name):
    (original, net), x = (net.float() for net in pair(name)), image(name).float()
    with torch.no_grad():
        assert relative_error(net(x), original(x)) < 1e-5
    found, expected = results(net.train(), x), results(original.train(), x)
    assert max(map(relative_error, found, expected)) < 1e-5
    assert list(net.state_dict()) == list(original.state_dict())
    original.load_state_dict(net.state_dict())


@pytest.mark.parametrize(("name", "options", "size"), VARIANTS)
def test_a_hosts_options(name, options, size):
    (original, net), x = pair(name, **options), image(name, size, batch=1)
    assert max(map(relative_error, results(net, x), results(original, x))) < 1e-10


def test_the_report_and_a_second_call():
    net = host("HAT")
    first_layers(net)[1].attn.softmax = nn.ReLU()
    report, classes = attnzoo.accelerate(net), list(map(type, net.modules()))
    assert str(report) == (
        "Accelerated 13 of 14 recognised layers\n"
        "the model: ShiftMask\n"
        "10 layers, from conv_first to conv_last: Convolution\n"
        "layers.0.residual_group.blocks.0: HAT\n"
        "layers.0.residual_group.overlap_attn: Overlapping\n"
        "layers.0.residual_group.blocks.1: skipped: it gave another result on a trial input"
    )
    assert attnzoo.accelerate(net) == report and list(map(type, net.modules())) == classes


def test_it_changes_no_weight_mode_or_generator():
    net = host("SwinIR").train()
    before, generator = copy.deepcopy(net), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert not attnzoo.accelerate(torch.compile(net, backend="eager")).skipped
    torch.testing.assert_close(net.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert all(part.training for part in net.modules()) and repr(net) == repr(before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_copies_pickles_and_replicas_use_their_own_weights():
    (original, net), x, file = pair("HAT"), image("HAT"), io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    copies = copy.deepcopy(net), torch.load(file, weights_only=False)
    layer = first_layers(net)[0]
    replica = layer._replicate_for_data_parallel()
    replica._modules = copy.deepcopy(layer._modules)
    for weight in net.parameters():
        nn.init.zeros_(weight)
    for other in copies:
        assert attention_calls(other, x) == 3
        torch.testing.assert_close(other(x), original(x))
    first_layers(copies[0])[0] = replica
    torch.testing.assert_close(copies[0](x), original(x))


def test_it_follows_an_optimizer_made_before_it():
    original, x = host("SwinIR", drop_path_rate=0), image("SwinIR")
    net = copy.deepcopy(original)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (original, net)]
    attnzoo.accelerate(net)
    for model, optimizer in [*zip((original, net), optimizers, strict=True)] * 2:
        model.train()(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(net.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", ["HAT", "SRFormer", "Restormer"])
def test_half_precision_is_as_near_as_the_hosts_own(name):
    (original, net), x = pair(name), image(name, (16, 16), batch=1)
    exact = original(x)
    with torch.no_grad():
        with torch.autocast("cpu"):
            mixed = [model.float()(x.float()) for model in (net, original)]
        half = [model.half()(x.half()) for model in (net, original)]
    for ours, theirs in (mixed, half):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize("name", ["HAT", "Restormer"])
def test_it_compiles_whole(name):
    (original, net), x = (net.float() for net in pair(name)), image(name).float()
    with torch.no_grad():
        compiled = torch.compile(net, fullgraph=True, backend="eager")
        assert relative_error(compiled(x), original(x)) < 1e-5


def test_the_gpus_kernels_take_an_accelerated_layer(device):
    """Without a GPU they are interpreted."""
    pytest.importorskip("triton")
    original, net = (first_layers(net)[1].to(device) for net in pair("SwinIR"))
    x = torch.randn(1, 32, 12, device=device)
    mixed = torch.autocast(device.type, torch.float16)
    with attnzoo.use_backend("triton"), attnzoo.record_backends() as used, mixed:
        found = net.float()(x, (4, 8))
    assert (used, found.dtype) == ({"triton"}, torch.float32)
    assert relative_error(found, original(x.double(), (4, 8))) < 2e-3


class LoRA(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, dtype=torch.float64)
        self.weight, self.bias = base.weight, base.bias
        self.extra = nn.Parameter(torch.zeros_like(base.weight))

    def forward(self, x):
        return super().forward(x) + x @ self.extra.T


def _hook(layer):
    layer.mlp.fc1.register_forward_hook(lambda module, args, y: 2 * y)


def _lora(layer):
    layer.attn.qkv = LoRA(layer.attn.qkv)


def _patch(layer):
    layer.mlp.forward = torch.tanh


def _other_norm(layer):
    layer.norm1 = nn.RMSNorm(12, dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(_hook, "mlp.fc1 has hooks"), (_lora, "LoRA"), (_patch, "patched"), (_other_norm, "RMSNorm")],
)
def test_a_changed_layer_runs_its_own_code_whether_changed_before_or_after(change, reason):
    (original, net), x = pair("SwinIR"), image("SwinIR")
    for model in (original, net):
        change(first_layers(model)[0])
    assert attention_calls(net, x) == 1
    expected = original(x)
    torch.testing.assert_close(net(x), expected)
    (found,) = attnzoo.accelerate(original).skipped.values()
    assert reason in found
    torch.testing.assert_close(original(x), expected)


def test_dropout_gets_the_layers_own_code_only_while_it_is_active():
    (original, net), x = pair("SwinIR", attn_drop_rate=0.2), image("SwinIR")
    assert (attention_calls(net, x), attention_calls(net.train(), x)) == (2, 0)
    assert torch.equal(results(net, x)[0], results(original.train(), x)[0])


def _gated_from_zero(layer, x, x_size):
    return layer.plain(x, x_size) + layer.gate * x


def _noisy_in_training(layer, x, x_size):
    return nn.functional.dropout(layer.plain(x, x_size), 0.1, layer.training)


@pytest.mark.parametrize("forward", [_gated_from_zero, _noisy_in_training])
def test_a_copy_that_differs_only_later_is_noticed(forward):
    layer = first_layers(host("SwinIR"))[1]
    members = {"forward": forward, "plain": type(layer).forward}
    layer.__class__ = type("Copy", (nn.Module,), dict(vars(type(layer))) | members)
    layer.gate = nn.Parameter(torch.zeros(12))
    assert "another result" in attnzoo.accelerate(layer).skipped[""]


def test_another_activation_is_called():
    layer, x = first_layers(host("SwinIR"))[1], torch.randn(1, 32, 12).double()
    layer.mlp.act = nn.GELU("tanh")
    expected = layer(x, (4, 8))
    assert attnzoo.accelerate(layer).accelerated
    torch.testing.assert_close(layer(x, x_size=(4, 8)), expected)


def test_a_stage_of_restormer_gives_a_result_that_can_be_viewed():
    stage = pair("Restormer")[1].encoder_level1
    assert stage(torch.randn(1, 8, 5, 6).double()).is_contiguous()


def test_counting_and_tracing_see_the_hosts_own_code():
    (original, net), x = pair("SwinIR"), image("SwinIR", (8, 8))
    assert attnzoo.macs(net, x) == attnzoo.macs(original, x)
    layer, tokens = first_layers(net)[0], torch.randn(1, 32, 12).double()
    assert "attnzoo" not in str(torch.export.export(layer, (tokens, (4, 8))).graph)


def convolutional():
    net = nn.Sequential(nn.Conv2d(3, 24, 3, 1, 1), nn.Conv2d(24, 32, 3, 1, 1), nn.Tanh())
    net.extend([nn.Conv2d(32, 24, 1), nn.Conv2d(24, 24, 3, 1, 1), nn.SiLU(inplace=True)])
    accelerated = copy.deepcopy(net)
    assert len(attnzoo.accelerate(accelerated).accelerated) == 4
    return net, accelerated


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_model_keeps_its_result_layout_and_second_derivatives(layout):
    x, found = torch.randn(2, 3, 30, 35).to(memory_format=layout).requires_grad_(), []
    for net in convolutional():
        with torch.no_grad(), attnzoo.explain_backends() as choices:
            y = net(x)
        (dx,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        found.append((y, dx, *torch.autograd.grad(dx.square().sum(), net.parameters())))
        assert y.is_contiguous(memory_format=layout)
    assert [choice[:2] for choice in choices].count(("convolve_tiles", "cpu")) == 2
    assert max(map(relative_error, found[1], found[0])) < 1e-5


def test_a_convolution_is_still_torchs_own_to_other_tools():
    (original, net), x = convolutional(), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        assert torch.equal(torch.jit.script(net)(x), original(x))
    assert torch.fx.symbolic_trace(net).code == torch.fx.symbolic_trace(original).code
    for model in (original, net):
        model[1].padding_mode = "circular"
        nn.utils.parametrizations.weight_norm(model[4])
    assert torch.equal(net(x), original(x))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        net(torch.randn(1, 4, 32, 32))


def test_a_layer_that_differs_from_the_others_only_in_its_index_is_noticed():
    net = host("SwinIR", depths=[6])
    attention = first_layers(net)[4].attn
    attention.relative_position_index = attention.relative_position_index.T.contiguous()
    assert list(attnzoo.accelerate(net).skipped) == ["layers.0.residual_group.blocks.4"]


def test_a_layer_takes_over_from_a_part_that_was_accelerated_first():
    net = host("HAT")
    attnzoo.accelerate(first_layers(net)[0].conv_block)
    attnzoo.accelerate(net)
    assert attention_calls(net, image("HAT")) == 3


def test_what_it_cannot_take():
    assert str(attnzoo.accelerate(nn.Linear(2, 2))) == "Accelerated 0 of 0 recognised layers"
    assert "meta device" in str(attnzoo.accelerate(host("SwinIR").to("meta")))
    with pytest.raises(TypeError, match=r"accelerate needs a torch\.nn\.Module, not a dict"):
        attnzoo.accelerate({})
