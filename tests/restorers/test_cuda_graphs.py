"""A graph changes nothing. These run on a CPU, with a tape in the place of CUDA."""

import copy
import itertools
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import attnzoo
import restorers
from restorers.acceleration import graph_status
from restorers.cuda_graphs import Graphed
from restorers.host_state import HostState
from restorers.training.step import TrainingStep
from tests.restorers import fake_cuda as fake
from tests.restorers.runs import call_before_step, column, crash, same_weights

pytestmark = pytest.mark.filterwarnings("error:running without a CUDA graph")

FILE_GENERATOR = random.Random()


@pytest.fixture(autouse=True)
def cuda():
    with fake.fake_cuda() as stand_in:
        yield stand_in


class Net(nn.Module):
    """With buffers that change as it trains. `middle(net, x)` is the part under test."""

    class_calls = 0

    def __init__(self, middle=lambda net, x: x):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.Conv2d(4, 3, 1)
        self.norm, self.middle = nn.BatchNorm2d(4), middle
        self.calls, self.notes = 0, SimpleNamespace(calls=[0])
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)
        self.numpy, self.old_numpy = np.random.default_rng(0), np.random.RandomState(0)

    def forward(self, x):
        return self.last(self.middle(self, self.norm(self.first(x))))


def seeded(make):
    for seed in (torch.manual_seed, random.seed, np.random.seed, FILE_GENERATOR.seed):
        seed(0)
    fake.generator.manual_seed(0)
    Net.class_calls = 0
    return make()


def images(count=8):
    return torch.rand(count, 2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def trained(make, **options):
    step = TrainingStep(seeded(make), **options)
    losses = [step(x, x.flip(1), 1e-2 / n, 1 - 1 / n) for n, x in enumerate(images(), 1)]
    return step.graph_status, [losses, step.state_dict(), fake.generator.get_state()]


@torch.no_grad()
def inferred(make, **options):
    net = restorers.optimize(seeded(make), **options)
    results = [net(x) for x in images()]
    return graph_status(net), [results, net.state_dict(), fake.generator.get_state()]


def as_without_graphs(run, make, **options):
    """The status of a run, after checking that its results and effects are the eager ones."""
    status, found = run(make, **options)
    off, wanted = run(make, **options, cuda_graphs=False)
    assert off == ("cuda_graphs is off", None)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    return status


both = pytest.mark.parametrize("run", [trained, inferred])


def dropout(net, x):
    return x * (fake.device_rand(x.shape) > 0.5)


def lazy_mask(net, x):
    if not hasattr(net, "mask"):
        net.mask = torch.rand(8).expand(8, 8)
    return x * net.mask


def test_the_stand_in_computes_nothing_in_a_capture_and_replays_no_python(cuda):
    total, calls = torch.ones(1), []
    replay, output = cuda(None).capture(lambda: calls.append(1) or total.add_(1) * 2)
    assert total == 1 and output.isnan()
    replay(), replay()
    assert (total, output, calls) == (3, 6, [1])


@both
@pytest.mark.parametrize("middle", [lambda net, x: x, dropout, lazy_mask])
def test_a_checked_graph_leaves_one_calls_effect(run, middle, cuda):
    assert as_without_graphs(run, lambda: Net(middle)) == (None, 0)
    assert cuda.replays == 6


@both
@pytest.mark.parametrize("attention", attnzoo.names())
def test_every_block_gets_a_graph(run, attention):
    options = {"dim": 8, "depths": [1], "num_heads": 1, "scale": 1, "attention": attention}
    status = as_without_graphs(run, lambda: restorers.build("teaformer-light", **options))
    assert status == (None, 0)


def counted(net, x):
    net.calls += 1
    return x * (1 + (net.calls > 6))


def counted_deep_down(net, x):
    net.notes.calls[0] += 1
    return x * (1 + (net.notes.calls[0] > 6))


def counted_by_the_class(net, x):
    Net.class_calls += 1
    return x * (1 + (Net.class_calls > 6))


def rebound(net, x):
    net.mean = 0.5 * getattr(net, "mean", 0) + x.detach().mean()
    return x + net.mean


def shifted(draw):
    return lambda net, x: x.roll(int(draw(net)), 2)


VARYING = {
    "torch's CPU generator": shifted(lambda net: torch.randint(2, ()).tolist()),
    "Python's global generator": shifted(lambda net: random.randrange(2)),
    "NumPy's global generator": shifted(lambda net: np.random.randint(2)),
    "model.torch": shifted(lambda net: torch.randint(2, (), generator=net.torch).tolist()),
    "model.python": shifted(lambda net: net.python.randrange(2)),
    "model.numpy": shifted(lambda net: net.numpy.integers(2)),
    "model.old_numpy": shifted(lambda net: net.old_numpy.randint(2)),
    "FILE_GENERATOR": shifted(lambda net: sum(FILE_GENERATOR.randrange(2) for _ in "xy")),
    "model.calls": counted,
    "model.notes.calls.0": counted_deep_down,
    "class_calls": counted_by_the_class,
    "model.mean": rebound,
}


@both
@pytest.mark.parametrize("name", VARYING)
def test_a_python_side_that_varies_stays_eager(run, name, cuda):
    status = as_without_graphs(run, lambda: Net(VARYING[name]))
    assert status.eager_reason.endswith(f"{name} changes from call to call")
    assert cuda.replays == 0


@pytest.mark.parametrize(
    ("held", "advance"),
    [
        (torch.zeros(()), lambda x: x.data.add_(1)),
        (np.zeros(2), lambda x: x.fill(1)),
        (itertools.count(), next),
        ([], lambda x: x.append(None)),
    ],
)
def test_other_counters_on_the_host_are_noticed(held, advance):
    net = Net()
    net.first.held = held
    before = HostState({"net": net}, torch.device("cuda"))
    advance(held)
    assert before.first_change(HostState({"net": net}, torch.device("cuda"))).startswith(
        "net.first.held"
    )


@both
def test_a_wait_for_the_device_stays_eager(run):
    status = as_without_graphs(run, lambda: Net(lambda net, x: x * x.max().item()))
    assert status == ("it waits for the GPU", None)


@pytest.mark.parametrize(
    ("run", "dropped", "where"),
    [
        (inferred, "convolution", "the result"),
        (inferred, "add_", "model.norm.num_batches_tracked"),
        (trained, "convolution_backward", "the weights"),
        (trained, "_fused_adamw_", "the weights"),
        (trained, "_foreach_mul_", "the EMA"),
    ],
)
def test_a_wrong_replay_costs_one_warning_and_nothing_else(run, dropped, where, cuda):
    cuda.drops = dropped
    with pytest.warns(UserWarning, match=f"relative error of .* in {where}") as caught:
        status = as_without_graphs(run, lambda: Net(dropout))
    assert (len(caught), cuda.replays, status.mode) == (1, 1, "eager")
    assert status.replay_error > 0.1


@both
def test_a_capture_that_fails_costs_one_warning_and_nothing_else(run):
    def middle(net, x):
        return x * x.max().item() if fake.FakeCuda.capturing() else dropout(net, x)

    with pytest.warns(UserWarning, match="the capture failed: operation not permitted") as caught:
        as_without_graphs(run, lambda: Net(middle))
    assert len(caught) == 1


def test_gradients_may_round_differently(cuda):
    cuda.noisy = "convolution_backward"
    status, _ = trained(Net)
    assert status.mode == "graph" and 0 < status.replay_error < 0.02


def test_a_result_of_nan_is_not_blamed_on_the_graph():
    assert trained(lambda: Net(lambda net, x: x * torch.nan))[0] == (None, 0)


def test_the_functions_own_warnings_get_through_and_several_results_stay_eager():
    graphed = Graphed(lambda x: (x, warnings.warn("mine", stacklevel=1)))
    with pytest.warns(UserWarning, match="mine") as caught:
        for _ in range(4):
            graphed(torch.ones(1))
    assert (len(caught), graphed.status.eager_reason) == (4, "its result is not one tensor")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net.last, "weight", nn.Parameter(2 * net.last.weight)),
        lambda net: setattr(net.norm, "eps", 1.0),
        lambda net: net.first.register_forward_hook(lambda _, x, y: y.sin()),
    ],
)
@torch.no_grad()
def test_a_stale_graph_leaves_no_trace(change, training):
    plain = Net().train(training)
    net = restorers.optimize(copy.deepcopy(plain))
    for index, x in enumerate(images()):
        if index == 4:
            assert graph_status(net).mode == "graph"
            change(net), change(plain)
        assert torch.equal(net(x), plain(x))
    assert same_weights(net, plain)


def test_a_copy_keeps_graphs_off():
    net = copy.deepcopy(restorers.optimize(Net(), cuda_graphs=False))
    assert graph_status(net).eager_reason == "cuda_graphs is off"


@pytest.mark.parametrize("draws", [False, True])
def test_gradient_checkpointing_is_graphed_unless_it_draws(draws):
    def make():
        net = restorers.build("swinir-light", dim=8, depths=[1], num_heads=1, scale=1)
        if draws:
            net.layers()[0].norm1.register_forward_hook(lambda layer, _, y: dropout(layer, y))
        return net

    status = as_without_graphs(trained, make, recompute=True, accumulate=2)
    assert status.eager_reason == ("it must draw the same random numbers twice" if draws else None)


def test_a_block_that_draws_its_shift_on_the_cpu_trains_as_on_a_cpu(tiny, tmp_path, block_file):
    source = block_file.read_text().replace(
        "qkv(x)", "qkv(x.roll(torch.randint(4, ()).tolist(), 1))"
    )
    block_file.write_text(source)
    config = tiny | {"steps": 8, "test_data": []}
    options = {"attention": f"{block_file}:RowAttention", "device": "cpu"}
    on, off = (
        restorers.train(config, tmp_path / str(graphs), cuda_graphs=graphs, **options)
        for graphs in (True, False)
    )
    assert same_weights(on.net, off.net)


def test_a_run_may_turn_graphs_off_as_it_resumes(tiny, tmp_path, monkeypatch):
    config = tiny | {"steps": 8, "log_every": 1, "checkpoint_every": 4}
    call_before_step(5, crash, monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="power cut"):
        restorers.train(config, tmp_path / "out", device="cpu")
    resumed = restorers.train(config, tmp_path / "out", device="cpu", cuda_graphs=False)
    modes = column(resumed.folder, "mode")
    assert [step for step in modes if modes[step] == "graph"] == [3, 4]
    assert same_weights(resumed.net, restorers.train(config, tmp_path / "whole", device="cpu").net)
