"""Exported files in ONNX Runtime and OpenVINO, against PyTorch, with perturbed weights."""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from spandrel.architectures.HAT import HAT

import attnzoo
import restorers
from attnzoo import ops
from attnzoo.backends.halo_tiles import tiled_axis
from attnzoo.ops.box import Span
from attnzoo.testing import perturb
from restorers.exporting.tiles import kinds_of
from restorers.user_blocks import load_block

SIZES = [(37, 53), (3, 5), (1, 1), (32, 32), (40, 56), (6, 90)]
CHOOSING = ["category", "topk"]  # tried on few pixels, among which a near tie is unlikely
SMOOTH = [name for name in attnzoo.names() if name not in CHOOSING]
OPENVINO = """
import sys
sys.modules["openvino_telemetry"] = None
import numpy, openvino
options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
model = openvino.Core().compile_model(sys.argv[1], "CPU", options)
numpy.savez(sys.argv[2], *[model(image)[0] for image in numpy.load(sys.argv[2]).values()])
"""


@pytest.fixture(autouse=True)
def _seeded_and_portable():
    torch.manual_seed(0)
    with attnzoo.use_backend("portable"):  # the kernels would take longer to compile than to run
        yield


def swinir(*blocks, **options):
    sizes = {"scale": 2, "dim": 8, "depths": [len(blocks)], "num_heads": 2}
    return perturb(restorers.build("swinir-light", attention=blocks, **sizes | options))


@torch.no_grad()
def assert_restored(found, net, image):
    wanted = net(image.to(next(net.parameters()).dtype)).float()
    torch.testing.assert_close(torch.from_numpy(found), wanted, atol=1e-4, rtol=0)


def assert_same_images(path, net, sizes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    for size in sizes:
        image = torch.rand(1, net.in_channels, *size)
        (found,) = session.run(["restored"], {"image": image.numpy()})
        assert_restored(found, net, image)


def assert_same_in_openvino(path, net, sizes):
    """In a process of its own, since it pins threads. Its telemetry is kept from loading."""
    if not find_spec("openvino"):
        pytest.skip("needs openvino")
    images = [torch.rand(1, net.in_channels, *size) for size in sizes]
    np.savez(path.with_suffix(".npz"), *images)
    subprocess.run([sys.executable, "-c", OPENVINO, path, path.with_suffix(".npz")], check=True)
    for image, found in zip(images, np.load(path.with_suffix(".npz")).values(), strict=True):
        assert_restored(found, net, image)


@pytest.mark.parametrize(
    ("blocks", "sizes"),
    [(SMOOTH[n::4], SIZES) for n in range(4)] + [(CHOOSING, [(13, 19), (3, 5), (1, 1), (6, 40)])],
    ids=lambda names: "+".join(x for x in names if isinstance(x, str)),
)
def test_every_block_in_both_runtimes(blocks, sizes, tmp_path):
    net = swinir(*blocks)
    path = restorers.export(net, tmp_path / "m.onnx").path
    assert "Scan" not in {node.op_type for node in onnx.load(path).graph.node}
    assert_same_images(path, net, sizes)
    assert_same_in_openvino(path, net, sizes[:4])


def test_the_equivariant_restorer_with_layers_that_repeat(tmp_path):
    blocks = {"name": "tea", "adaptive": False, "window_size": 3}
    net = perturb(restorers.build("equivariant", attention=blocks, dim=16, depths=[2, 2], scale=2))
    assert_same_images(restorers.export(net, tmp_path / "m.onnx").path, net, [*SIZES, (300, 200)])


def test_a_u_shaped_restorer(tmp_path):
    sizes = {"dim": 4, "depths": [1, 2], "num_heads": [1, 2], "refinement_depth": 0}
    options = {"norm_bias": False, "dual_pixel": True, "in_channels": 6}
    net = perturb(restorers.build("restormer", **sizes | options), 0.3)
    path = restorers.export(net, tmp_path / "m.onnx").path
    assert_same_images(path, net.double(), [*SIZES, (512, 512)])  # in float32, torch loses digits


def test_the_operators_options(own_registry, tmp_path):
    @attnzoo.register("unusual")
    class Unusual(attnzoo.Attention):
        def forward(self, x):
            q = x.unflatten(3, (2, 4))
            v = q[..., :3]
            index = torch.arange(x.shape[2])[:, None, None] * 7 + torch.arange(-9, 21, 5).view(2, 3)
            near = ops.sliding_attention(q, q, v, (3, 5), (3, 1), scale=30.0, return_lse=True)
            listed = ops.indexed_attention(q, q, q[..., :1], index.expand(v.shape), v)
            return torch.cat(
                [near[0], listed + torch.logaddexp(near[1], q[..., 0])[..., None] / 99], 4
            ).flatten(3)

    net = swinir("unusual", upsampler="nearest", bottleneck=True, image_skip=True, in_channels=1)
    assert_same_images(restorers.export(net, tmp_path / "m.onnx").path, net, SIZES)
    assert_same_in_openvino(tmp_path / "m.onnx", net, SIZES[:2])


def spans():
    for window, dilation in product((1, 3, 15, 21), (1, 2, 3)):
        yield Span(window, True, dilation=dilation)
    for window, shift, halo, zero_pad in product((4, 12), (0, 2), (0, 2, 14), (False, True)):
        for more in ({}, {"dilation": 3}, {"key_stride": 2}, {"query_stride": 2}, {"paired": True}):
            yield Span(window, False, shift, halo=halo, zero_pad=zero_pad, **more)
    for window, stride in product((3, 15, 45), ("key_stride", "query_stride")):
        yield Span(window, True, **{stride: 3})


def test_tiles_of_one_kind_have_one_bias():
    for span, cells in product(spans(), (1, 2, 7, 16, 25, 47, 72, 97, 145)):
        axis = tiled_axis(span, cells * span.key_stride, torch.device("cpu"))
        of_tile, bias_index = kinds_of(span, axis)
        wanted = torch.where(axis.seen, axis.bias_index, span.bias_side)
        assert torch.equal(bias_index[of_tile], wanted), (span, cells)


def test_a_fixed_size(tmp_path):
    net = swinir("window", "window")
    restorers.export(net, tmp_path / "m.onnx", size=(21, 30))
    graph = onnx.load(tmp_path / "m.onnx").graph
    ends = [
        [side.dim_value for side in end.type.tensor_type.shape.dim]
        for end in (*graph.input, *graph.output)
    ]
    assert ends == [[1, 3, 21, 30], [1, 3, 42, 60]]
    assert_same_images(tmp_path / "m.onnx", net, [(21, 30)])
    for size, message in ((21, "size must be"), ((21, 0), "the width must be")):
        with pytest.raises(ValueError, match=message):
            restorers.export(net, tmp_path / "n.onnx", size=size)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_another_authors_model_with_a_swapped_layer(tmp_path):
    sizes = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
    torch.save(perturb(HAT(**sizes, squeeze_factor=4), 0.3).state_dict(), tmp_path / "hat.pth")
    net = restorers.load(tmp_path / "hat.pth")
    attnzoo.swap(net.model, "sliding", layers=lambda name: name.endswith("blocks.1"))
    assert len(net.blocks()) == 1
    restorers.export(net, tmp_path / "m.onnx", size=(21, 30))
    assert_same_images(tmp_path / "m.onnx", net, [(21, 30)])
    assert_same_in_openvino(tmp_path / "m.onnx", net, [(21, 30)])


def test_the_command_writes_one_standard_file_and_keeps_an_old_one(cli, tmp_path):
    net = swinir("none", upsampler="classical", scale=3)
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
    net = restorers.optimize(swinir("conv").half())
    exported = restorers.export(torch.compile(net, backend="eager"), tmp_path / "m.onnx")
    assert net.training and "forward" in vars(net) and net.first.weight.dtype == torch.float16
    assert_same_images(exported.path, net.float(), [(9, 11)])


def test_a_block_of_your_own(cli, block_file, tmp_path):
    block = f"{block_file}:RowAttention"
    net = swinir({"name": load_block(block), "drop": 0.5}).eval()
    restorers.save(net, tmp_path / "m.safetensors")
    assert cli("export", "m.safetensors", "-o", "new/m.onnx", "--block", block).status == 0
    assert_same_images(tmp_path / "new/m.onnx", net, SIZES)


def on_edge(x):
    """Rounding flips a few of these signs, as it does the choices of `topk` on a large image."""
    return (x * 1e4).sin().sign() / 10


def test_near_ties_are_no_reason_to_refuse(own_registry, tmp_path):
    @attnzoo.register("tied")
    class Tied(attnzoo.Attention):
        def forward(self, x):
            return on_edge(x)

    assert restorers.export(swinir("tied"), tmp_path / "m.onnx", size=(64, 64)).difference > 1e-3


def pooled(x, grid):
    cells = torch.nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), grid)
    return cells.amax((2, 3))[:, None, None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.shape[1] > 64 else -x, "differs from PyTorch"),
        (lambda x: x * int(x.shape[1]) / 37, "every size: .* plain numbers. Try one size"),
        (lambda x: x + torch.rand_like(x), "draw random numbers"),
        (lambda x: on_edge(x) + (x if x.shape[1] > 64 else -x), "differs from PyTorch"),
        (lambda x: x + pooled(x, 4), "use attnzoo.ops.average_pool"),
    ],
)
def test_a_block_that_would_be_exported_wrong_is_refused(function, message, own_registry, tmp_path):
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
