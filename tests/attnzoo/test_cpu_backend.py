"""What is particular to the CPU backend: its threads, its addresses, and when it stands aside."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnzoo
from attnzoo import ops, use_backend
from attnzoo.backends.cpu import attention, attention_kernels, channel
from attnzoo.backends.cpu.backend import CPU
from attnzoo.fusion import Linear, Norm
from attnzoo.fusion.operators import norm_linear, resample_pair
from attnzoo.fusion.padding import Padding

BLOCKS = ["window", "sliding", "tea", "channel", "global"]
WHOLE = Padding(1, 1)


@pytest.fixture(autouse=True)
def seed_and_restore_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def trained(name):
    block = attnzoo.build(name, dim=20, num_heads=2)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.2)
    return block


def step(block, x, run=None):
    """The result, and the gradients of the input and every parameter."""
    x = x.detach().requires_grad_()
    y = (block if run is None else run)(x)
    return y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], y.detach().cos())


def identical(a, b):
    return all(torch.equal(*pair) for pair in zip(a, b, strict=True))


@pytest.mark.parametrize(
    ("attend", "window", "option"),
    [
        (ops.sliding_attention, 15, 1),
        (ops.sliding_attention, 3, 2),
        (ops.sliding_attention, 21, 1),
        (ops.window_attention, 7, 3),
        (ops.window_attention, 16, 8),
    ],
)
@pytest.mark.parametrize("size", [(149, 6), (5, 77)], ids=["many bands", "many strips"])
def test_gradients_are_right_where_bands_and_strips_meet(attend, window, option, size, monkeypatch):
    monkeypatch.setattr(attention, "CACHED", 0)
    torch.set_num_threads(3)
    inputs = [torch.randn(2, *size, 2, 17, requires_grad=True) for _ in "qkv"]
    inputs.append(torch.randn(2, 2 * window - 1, 2 * window - 1, requires_grad=True))
    grads = torch.randn(2, *size, 2, 17), torch.randn(2, *size, 2)

    def results(backend):
        with use_backend(backend):
            outputs = attend(*inputs[:3], window, option, inputs[3], return_lse=True)
        return *outputs, *torch.autograd.grad(outputs, inputs, grads)

    torch.testing.assert_close(results("cpu"), results("reference"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["window", "adaptive", "downsampled", "global"])
def test_results_do_not_depend_on_the_thread_count(name):
    block, x = trained(name), torch.randn(2, 101, 13, 20)
    torch.set_num_threads(1)
    expected = step(block, x)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert identical(step(block, x), expected)


def test_sums_between_channels_do_not_depend_on_the_thread_count():
    # The whole block does: so does the gradient of torch's softmax.
    a, b = torch.randn(2, 2, 1313, 2, 10)
    torch.set_num_threads(1)
    expected = channel._products(a, b)
    torch.set_num_threads(5)
    assert torch.equal(channel._products(a, b), expected)


def test_python_threads_may_call_at_once():
    torch.set_num_threads(2)
    block, inputs = trained("tea"), [torch.randn(1, 20 + i, 17, 20) for i in range(8)]
    expected = [step(block, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(identical, pool.map(lambda x: step(block, x), inputs), expected))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@torch.no_grad()
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    torch.set_num_threads(2)
    block, x = trained("tea"), torch.randn(1, 64, 64, 20)
    expected = block(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(block(x), expected), daemon=True
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_offsets_beyond_32_bits(tmp_path):
    file = tmp_path / "sparse"
    memory = torch.from_numpy(np.memmap(file, np.float32, "w+", shape=2**31 + 2**29 + 99))
    file.unlink()
    near = torch.randn(1, 6, 3, 2, 5)
    far = memory.as_strided(near.shape, (1, 2**29, 10, 5, 1)).copy_(near)
    weight = torch.randn(10, 1, 3, 3)

    def results(x):
        x = x.detach().requires_grad_()
        y = ops.sliding_attention(x, *resample_pair(x, x, (weight, weight), 2, WHOLE), 3)
        y = y + ops.channel_attention(x, x, x, torch.ones(2)) + ops.average_pool(x, 1)
        return y, *torch.autograd.grad(y, x, near)

    assert identical(results(far), results(near))


def test_a_new_size_compiles_nothing():
    step(trained("sliding"), torch.randn(1, 8, 8, 20))
    kernels = attention_kernels.forward, attention_kernels.backward
    before = [dict(kernel.compiled) for kernel in kernels]
    block = attnzoo.build("window", dim=33, num_heads=1, window_size=5, rel_pos_bias=False)
    step(block, torch.randn(3, 11, 1, 33))
    assert [kernel.compiled for kernel in kernels] == before


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_bad_pixel_shows_in_the_result_and_stays_in_its_image(name, poison):
    x = torch.randn(2, 9, 10, 20)
    x[0, 4, 4, 3] = poison
    y, dx = step(trained(name), x)[:2]
    assert y[0, 4, 4].isnan().all() and dx[0, 4, 4].isnan().all()
    assert y[1].isfinite().all() and dx[1].isfinite().all()


def test_a_nan_key_spoils_only_the_queries_that_see_it():
    q, k, v = torch.randn(3, 1, 12, 12, 1, 4)
    k[0, 5, 6] = torch.nan
    spoilt = torch.zeros(12, 12, dtype=torch.bool)
    spoilt[4:7, 5:8] = True
    assert torch.equal(ops.sliding_attention(q, k, v, 3)[0, :, :, 0, 0].isnan(), spoilt)


@pytest.mark.parametrize("name", BLOCKS)
def test_whole_blocks_match_their_definitions(name):
    block, x = trained(name), torch.randn(2, 20, 9, 11).permute(0, 2, 3, 1)
    with use_backend("reference"):
        expected = step(block, x)
    with torch.inference_mode():
        torch.testing.assert_close(block(x), expected[0], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(step(block, x), expected, rtol=1e-4, atol=1e-4)
    assert identical(
        step(block, x, lambda x: checkpoint(block, x, use_reentrant=False)), step(block, x)
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_compilation_autocast_and_empty_batches_still_work(name):
    block, x = trained(name), torch.randn(1, 9, 11, 20)
    expected = step(block, x)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(block, x, compiled), expected, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = block(x)
    assert rounded.dtype == torch.bfloat16
    assert (rounded - expected[0]).norm() < 0.05 * expected[0].norm()
    assert step(block, x[:0])[0].shape == (0, 9, 11, 20)


@pytest.mark.parametrize(
    ("norm", "weight"),
    [
        (None, torch.ones(4, 9)),
        (Norm(torch.ones(9), None, 1e-5), torch.ones(4, 8)),
        (None, torch.ones(4, 8).double()),
    ],
)
def test_weights_that_do_not_fit_are_never_read(norm, weight):
    args = torch.randn(5, 8), norm, Linear(weight, None), WHOLE
    assert CPU.kernels["norm_linear"].why_not(*args)
    with pytest.raises(RuntimeError):
        norm_linear(*args)


def test_second_derivatives_are_refused_with_a_way_out():
    block, x = trained("channel"), torch.randn(1, 4, 4, 20, requires_grad=True)
    with pytest.raises(RuntimeError, match="portable"):
        torch.autograd.grad(block(x).sum(), x, create_graph=True)
    with use_backend("portable"):
        y = block(x)
    assert torch.autograd.grad(y.sum(), x, create_graph=True)[0].requires_grad


def test_a_bias_of_minus_infinity_masks_keys_in_a_partly_filled_tile():
    q, k, v = (torch.randn(1, 5, 6, 1, 4, requires_grad=True) for _ in "qkv")
    only_itself = torch.full((1, 15, 15), -torch.inf)
    only_itself[0, 7, 7] = 0
    out, grad = ops.window_attention(q, k, v, 8, bias=only_itself), torch.randn(v.shape)
    found = out, *torch.autograd.grad(out, (q, k, v), grad)
    torch.testing.assert_close(found, (v, 0 * q, 0 * k, grad))
