"""Every block and option through the public API, with the backends in a GPU's order.

Without a GPU, Triton's interpreter runs the kernels, and checks each on first use.
"""

import copy

import pytest
import torch

import attnzoo
from attnzoo.symmetry import relative_error
from attnzoo.testing import perturb

pytestmark = pytest.mark.usefixtures("gpu_route")

SMALL = {"window_size": 3}
CASES = [
    ("global", {}),
    ("global", {"position": "none"}),
    ("window", {"shift": 4}),
    ("window", {"window_size": 4, "rel_pos_bias": False}),
    ("sliding", SMALL | {"rel_pos_bias": "local"}),
    ("sliding", SMALL | {"dilation": 2, "rel_pos_bias": False}),
    ("adaptive", SMALL | {"offset_kernel": 1, "rel_pos_bias": False}),
    ("adaptive", SMALL | {"offset_kernel": 7, "rel_pos_bias": False}),
    ("downsampled", {"grid": 2}),
    ("downsampled", {"grid": 9}),
    ("downsampled", {"pool": "slots"}),
    ("tea", SMALL | {"grid": 2}),
    ("tea", SMALL | {"offset_kernel": 7, "grid": 2}),
    ("tea", SMALL | {"adaptive": False, "pool": "polyphase"}),
    ("channel", {}),
    ("group", SMALL | {"group": "c4", "encoding": "gsa"}),
    ("group", SMALL | {"group": "c4", "form": "literal"}),
    ("window", {"window_size": 4, "qkv_bias": False, "qk_norm": True, "proj_drop": 0.5}),
    ("channel", {"qkv_bias": True, "qk_norm": True}),
    ("overlapping", {"window_size": 4, "halo": 1}),
    ("rectangle", {"window_size": (2, 4), "shifted": True}),
    ("permuted", {"window_size": 4, "qk_norm": True}),
    ("anchored", {"window_size": (2, 4), "anchor_stride": 2}),
    ("grid", {"window_size": 2}),
    ("category", {"category_size": 16, "num_tokens": 3, "reduced_dim": 4}),
    ("topk", SMALL | {"top_k": 4}),
    ("linear", {}),
    ("none", {}),
    ("conv", {"kernel_size": 3}),
]
HALF = torch.float16  # the interpreter lacks bfloat16


def results(block, call, x):
    y = call(x.requires_grad_())
    if not torch.is_grad_enabled():
        return (y,)
    dout = torch.arange(y.numel()).sin().view(y.shape).to(y)
    dx, *rest = torch.autograd.grad(y, [x, *block.parameters()], dout)
    return y, dx, torch.cat([grad.flatten() for grad in rest])


def error(block, call, x):
    exact = copy.deepcopy(block).double()
    with attnzoo.use_backend("reference"):
        wanted = results(exact, exact, x.detach().double())
    return max(map(relative_error, results(block, call, x), wanted))


def subject(name, options, device):
    block = perturb(attnzoo.build_at({"name": name, **options}, 10, num_heads=1)).eval()
    return block.to(device), torch.randn(1, 3, 4, 10).to(device)


def test_the_cases_have_every_option_of_every_block():
    tried = {option for _, options in CASES for option in options} | {"num_heads", "layer_index"}
    assert {name for name, _ in CASES} == set(attnzoo.names())
    assert tried == {option for name in attnzoo.names() for option in attnzoo.info(name).options}


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_eager_and_compiled_under_autocast(name, options, device):
    block, x = subject(name, options, device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    # Interpreting the tied group's backward pass takes minutes, and test_group.py does it once.
    gradients = device.type == "cuda" or options.get("encoding") != "gsa"
    with torch.set_grad_enabled(gradients), attnzoo.explain_backends() as choices:
        for call in (block, compiled):
            assert error(block, torch.autocast(device.type, HALF)(call), x) < 1e-2
    backends = {choice.backend for choice in choices}
    # On a GPU, torch's products may be faster, and some blocks have no other kernel of ours.
    outrun = any("faster here" in choice.declined.get("triton", "") for choice in choices)
    assert ("triton" in backends or outrun) and "cpu" not in backends


@pytest.mark.parametrize("name", attnzoo.names())
def test_float64_falls_back_and_says_why(name, device):
    block, x = subject(name, {}, device)
    with attnzoo.explain_backends() as choices:
        assert error(block.double(), block, x.double()) < 1e-10
    reasons = [choice.declined["triton"] for choice in choices if "triton" in choice.declined]
    assert any("float64" in reason for reason in reasons) or name in ("global", "none")
    assert "triton" not in {choice.backend for choice in choices}


@pytest.mark.parametrize(
    ("dim", "dtype", "scale", "reason"),
    [
        (8, torch.float64, 0.3, "no kernels for torch.float64"),
        (200, torch.float32, 0.3, "heads have at most"),
        (8, torch.float32, 0.0, "needs a scale"),
    ],
)
def test_a_call_that_triton_refuses(dim, dtype, scale, reason, device):
    block = perturb(attnzoo.build("tea", dim, num_heads=1, window_size=3, adaptive=False))
    block.to(device, dtype).scale = scale
    x = torch.randn(1, 3, 4, dim).to(device, dtype)
    assert error(block, block, x) < 1e-4
    assert error(block, torch.compile(block, fullgraph=True, backend="aot_eager"), x) < 1e-4
    with attnzoo.use_backend("triton"), pytest.raises(RuntimeError, match=f"triton.*{reason}"):
        block(x)


def test_a_compiled_tea_of_the_papers_width_keeps_the_attention_kernel(device):
    block, graphs = perturb(attnzoo.build("tea", dim=180)).to(device), []
    compiled = torch.compile(
        block, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    x = torch.randn(1, 3, 4, 180, device=device)
    with torch.no_grad():
        found = compiled(x)
        with attnzoo.use_backend("reference"):
            assert relative_error(found, block(x)) < 1e-4
    assert "triton_attention" in graphs[0]
