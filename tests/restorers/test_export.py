"""Exported files in ONNX Runtime, against PyTorch, with every weight off its initial value."""

import json
import sys

import onnx
import onnxruntime
import pytest
import torch

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.user_blocks import load_block

SIZES = [(37, 53), (3, 5), (1, 1), (32, 32), (40, 56), (6, 90)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def swinir(*blocks, **options):
    sizes = {"scale": 2, "dim": 8, "depths": [len(blocks)], "num_heads": 2}
    return perturb(restorers.build("swinir-light", attention=blocks, **sizes | options))


@torch.no_grad()
def assert_same_images(path, net, sizes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    for size in sizes:
        image = torch.rand(1, net.in_channels, *size)
        (found,) = session.run(["restored"], {"image": image.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), net(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", attnzoo.names())
def test_every_block_at_every_size(attention, tmp_path):
    net = swinir(attention)
    exported = restorers.export(net, tmp_path / "m.onnx")
    # At 512×512, global attention takes minutes, and group attention is 72 attentions.
    large = (96, 112) if attention in ("global", "group") else (512, 512)
    assert_same_images(exported.path, net, [*SIZES, large])


def test_the_equivariant_restorer(tmp_path):
    net = perturb(restorers.build("equivariant", scale=2, dim=8, depths=[1]))
    assert_same_images(restorers.export(net, tmp_path / "m.onnx").path, net, SIZES)


def test_the_options_of_blocks_and_of_swinir(tmp_path):
    net = swinir(
        {"name": "window", "window_size": 7, "shift": 3},
        {"name": "sliding", "window_size": 5, "dilation": 3, "rel_pos_bias": False},
        upsampler="nearest",
        bottleneck=True,
        img_range=255,
        image_skip=True,
        in_channels=1,
    )
    assert_same_images(restorers.export(net, tmp_path / "m.onnx").path, net, SIZES)


def test_a_u_shaped_restorer_with_every_block(tmp_path):
    sizes = {"dim": 4, "depths": [1, 1, 2], "num_heads": [1, 1, 2], "refinement_depth": 1}
    options = {"norm_bias": False, "dual_pixel": True, "in_channels": 6}
    blocks = ["channel", "tea", "global", "window", "sliding", "adaptive", "downsampled"]
    net = perturb(restorers.build("restormer", attention=blocks, **sizes | options), 0.3)
    assert_same_images(restorers.export(net, tmp_path / "m.onnx").path, net, [*SIZES, (512, 512)])


def test_the_command_writes_one_standard_file_and_keeps_an_old_one(cli, tmp_path):
    net = swinir("window", upsampler="classical", scale=3)
    restorers.save(net, tmp_path / "m.safetensors")
    (tmp_path / "m.onnx").write_text("earlier")
    assert "--overwrite" in cli("export", "m.safetensors", "-o", "m.onnx").err
    assert "ends in .onnx" in cli("export", "m.safetensors", "-o", "m.txt").err
    assert (tmp_path / "m.onnx").read_text() == "earlier"

    result = cli("export", "m.safetensors", "-o", "m.onnx", "--overwrite", "--json")
    assert json.loads(result.out)["difference"] < 1e-4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.safetensors"]
    model = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    sides = [
        side.dim_param or side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim
    ]
    assert sides == ["batch", 3, "height", "width"]
    assert b"swinir.py" not in model.SerializeToString()
    assert_same_images(tmp_path / "m.onnx", net, [(40, 56)])


def test_a_model_in_use_is_left_as_it_was(tmp_path):
    net = restorers.optimize(swinir("channel").half())
    exported = restorers.export(torch.compile(net, backend="eager"), tmp_path / "m.onnx")
    assert net.training and "forward" in vars(net) and net.first.weight.dtype == torch.float16
    assert_same_images(exported.path, net.float(), [(9, 11)])


def test_a_block_of_your_own(cli, block_file, tmp_path):
    block = f"{block_file}:RowAttention"
    net = swinir({"name": load_block(block), "drop": 0.5}).eval()
    restorers.save(net, tmp_path / "m.safetensors")
    assert cli("export", "m.safetensors", "-o", "new/m.onnx", "--block", block).status == 0
    assert_same_images(tmp_path / "new/m.onnx", net, SIZES)


def pooled(x, grid):
    cells = torch.nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), grid)
    return cells.amax((2, 3))[:, None, None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.shape[1] > 64 else -x, "differs from PyTorch"),
        (lambda x: x * int(x.shape[1]) / 37, "can't be exported for every size"),
        (lambda x: x + pooled(x, 4), "use attnzoo.ops.average_pool"),
    ],
)
def test_a_block_that_would_freeze_a_size_is_refused(function, message, own_registry, tmp_path):
    @attnzoo.register("sized")
    class Sized(attnzoo.Attention):
        def forward(self, x):
            return function(x)

    with pytest.raises(ValueError, match=message):
        restorers.export(swinir("sized"), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="can't export a Conv2d"):
        restorers.export(torch.nn.Conv2d(3, 3, 1), tmp_path / "m.onnx")


def test_without_the_extra_the_command_says_what_to_install(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "restorers.exporting.exporter", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'attnzoo[onnx]'" in cli("export", "m.safetensors", "-o", "m.onnx").err
