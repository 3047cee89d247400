"""Who runs a call, why, and that one thread's settings are its own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnzoo
from attnzoo import ops, use_backend
from attnzoo.dispatch import BACKENDS
from attnzoo.testing import perturb


def in_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def backend_now():
    q = torch.zeros(1, 3, 3, 1, 4)
    with attnzoo.record_backends() as used:
        ops.sliding_attention(q, q, q, 3)
    return used.pop()


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_operators_take_keywords():
    x = torch.randn(1, 6, 7, 2, 4)
    wanted = ops.average_pool(x, 4)
    assert torch.equal(ops.average_pool(x, grid=4), wanted)
    assert torch.equal(ops.average_pool(grid=4, x=x), wanted)
    found = ops.channel_attention(x, x, temperature=torch.ones(2), v=x)
    assert torch.equal(found, ops.channel_attention(x, x, x, torch.ones(2), None))
    for args, keywords in [((x,), {}), ((x,), {"size": 4}), ((x, 4), {"grid": 4}), ((x, 4, 4), {})]:
        with pytest.raises(TypeError, match="average_pool"):
            ops.average_pool(*args, **keywords)


def test_a_kernel_for_no_operator_is_refused():
    with pytest.raises(ValueError, match="did you mean 'box_attention'"):
        BACKENDS["cpu"].kernel("box_atention")


def test_each_choice_is_explained():
    x = torch.zeros(1, 4, 4, 1, 8)
    with attnzoo.explain_backends() as choices:
        ops.average_pool(x, 2)
        ops.average_pool(x.double(), 2)
        ops.channel_attention(x.double(), x.double(), x.double(), torch.ones(1))
    names = [("average_pool", "cpu"), ("average_pool", "portable"), ("channel_attention", "torch")]
    assert [choice[:2] for choice in choices] == names
    assert [list(choice.declined) for choice in choices] == [[], ["cpu"], ["cpu", "portable"]]
    assert "only float32" in choices[1].declined["cpu"]


def test_a_variable_sets_the_order_for_a_whole_process():
    code = "from tests.attnzoo.test_dispatch import *; print(in_thread(backend_now))"
    assert python(code, ATTNZOO_BACKENDS="xformers, Portable") == ["portable"]


def test_overlapping_blocks_of_two_threads_stay_apart():
    step = threading.Barrier(2)

    def work(name, first):
        seen = []
        first or step.wait()
        with use_backend(name):
            first and step.wait()
            step.wait()
            seen.append(backend_now())
            first or step.wait()
        first and step.wait()
        return [*seen, backend_now()]

    with ThreadPoolExecutor(2) as pool:
        seen = list(pool.map(work, ["portable", "reference"], [True, False]))
    assert seen == [["portable", "cpu"], ["reference", "cpu"]] and backend_now() == "cpu"


def test_counting_in_one_thread_has_no_effect_on_another():
    block, x = perturb(attnzoo.build("tea", 16)), torch.randn(1, 9, 9, 16)
    theirs = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()

    @torch.no_grad()
    def restore():
        return block(x), theirs(x[0])

    class Paused(nn.Module):
        def forward(self, x):
            self.meanwhile = in_thread(restore)
            return x @ x.T

    paused = Paused()
    assert attnzoo.macs(paused, torch.ones(3, 5)) == 3 * 3 * 5
    torch.testing.assert_close([paused.meanwhile, restore()], [restore()] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("when", ["inside", "after", "in another thread", "under another backend"])
@pytest.mark.parametrize("forward", [None, "portable", "reference"])
def test_a_recomputed_backward_pass_sees_its_forwards_backend(forward, when):
    block, x = perturb(attnzoo.build("tea", 16)), torch.randn(1, 9, 9, 16, requires_grad=True)

    def gradient(call):
        with use_backend(forward) if forward else torch.enable_grad():
            loss = call(x).square().sum()
            if when == "inside":
                return torch.autograd.grad(loss, x)
        if when == "in another thread":
            return in_thread(lambda: torch.autograd.grad(loss, x))
        with use_backend("cpu" if forward else "portable") if "under" in when else torch.no_grad():
            return torch.autograd.grad(loss, x)

    found = gradient(lambda x: checkpoint(block, x, use_reentrant=False))
    assert torch.equal(found[0], gradient(block)[0]) and backend_now() == "cpu"


def test_a_checkpoint_may_choose_a_backend_for_part_of_itself():
    block, x = perturb(attnzoo.build("tea", 16)), torch.randn(1, 9, 9, 16, requires_grad=True)

    def twice(x):
        return block(use_backend("portable")(block)(x))

    losses = twice(x).sum(), checkpoint(twice, x, use_reentrant=False).sum()
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))


def test_a_reentrant_checkpoint_sees_the_backend_of_its_backward_call(device):
    block = attnzoo.build("sliding", 8).to(device)
    x = torch.randn(1, 4, 4, 8, device=device, requires_grad=True)
    with use_backend("portable"), attnzoo.explain_backends() as choices:
        checkpoint(block, x, use_reentrant=True).sum().backward()
    attention = [choice.backend for choice in choices if choice.operator == "box_attention"]
    assert attention == ["portable"] * 2


def test_a_compiled_block_follows_each_threads_backend():
    block, x, graphs = attnzoo.build("sliding", 8), torch.randn(1, 4, 4, 8), []
    compiled = torch.compile(
        block, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    compiled(x)
    in_thread(lambda: use_backend("portable")(compiled)(x))
    compiled(x)
    assert ["attnzoo" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("name", attnzoo.names())
def test_a_gradient_penalty_on_the_portable_backend(name):
    block = perturb(attnzoo.build(name, 8))
    x = torch.randn(1, 5, 6, 8, requires_grad=True)

    def penalty_gradient(backend):
        with use_backend(backend):
            y = block(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, next(block.children()).weight])

    found, wanted = penalty_gradient("portable"), penalty_gradient("reference")
    assert max(map(attnzoo.symmetry.relative_error, found, wanted)) < 1e-4


def test_second_derivatives_of_attention_to_itself():
    x = torch.randn(1, 2, 3, 1, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: ops.full_attention(x, x, x), x)


def test_the_first_count_of_torchs_flop_counter_includes_attention():
    first, second = python("""
import torch, attnzoo
from torch.utils.flop_counter import FlopCounterMode
for _ in range(2):
    with FlopCounterMode(display=False) as counter:
        attnzoo.build("sliding", 8)(torch.ones(1, 20, 20, 8))
    print(counter.get_total_flops())
""")
    assert int(first) == int(second) == 2 * attnzoo.build("sliding", 8).macs(20, 20)
