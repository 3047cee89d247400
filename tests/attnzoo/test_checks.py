"""The check on first use, tried by planting faults in the kernels of both compiled backends."""

import ctypes
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch

import attnzoo
from attnzoo.dispatch import BACKENDS, Kernel, settings, store, trial, verdicts
from attnzoo.ops import average_pool, sliding_attention
from tests.restorers.launching import Child

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("new_process")


@pytest.fixture(params=["cpu", "triton"])
def backend(request, device):
    """A backend that is the default, and its device."""
    if request.param == "triton":
        request.getfixturevalue("gpu_route")
    where = CPU if request.param == "cpu" else device
    assert attnzoo.backend_status(where)[request.param] is None
    return request.param, where


def plant(patch, backend, fault, operator="box_attention", **traits):
    """`fault` gets the kernel's first result, and returns what the kernel gives in its place."""
    attnzoo.backend_status(CPU)
    kernel, launches = BACKENDS[backend].kernels[operator], []

    def run(*args):
        launches.append(args[0].shape)
        result = kernel.run(*args)
        return (fault(result[0]), *result[1:]) if isinstance(result, tuple) else fault(result)

    patch.setitem(BACKENDS[backend].kernels, operator, kernel._replace(run=run, **traits))
    return launches


def attend(device=CPU, window=3, gradients=True):
    """A result, and its gradient."""
    x = torch.randn(1, 4, 5, 1, 8, generator=torch.Generator().manual_seed(0)).to(device)
    y = sliding_attention(x.requires_grad_(gradients), x, x, window)
    return (y, *torch.autograd.grad(y.square().sum(), x)) if gradients else (y,)


def assert_right(device=CPU, **options):
    found = attend(device, **options)
    with attnzoo.use_backend("reference"):
        torch.testing.assert_close(found, attend(device, **options))


def faults(device=CPU):
    return [x.fault for each in verdicts.stored_verdicts(device).values() for x in each if x.fault]


def one_wrong_pixel(y):
    wrong = torch.zeros_like(y)
    wrong[-1, -1, -1, 0, 0] = 0.01
    return y + wrong


def racing():
    calls = itertools.count()
    return lambda y: y * (1 + next(calls) % 2 * 2**-22)


def compile_error(y):
    raise NameError("at 12:4:\n'tl.dott' is not defined")


FAULTS = {
    "a wrong product": (lambda y: y * 1.01, "is wrong"),
    "one wrong pixel": (one_wrong_pixel, "is wrong"),
    "a wrong gradient": (lambda y: y.detach() + 1.01 * (y - y.detach()), "is wrong"),
    "NaN": (lambda y: y * torch.nan, "is wrong"),
    "a race": (racing(), "two different results"),
    "a compile error": (compile_error, "raised NameError: at 12:4: 'tl.dott' is not defined"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_gives_way_with_one_warning(
    backend, fault, message, monkeypatch, new_process
):
    name, device = backend
    launches = plant(monkeypatch, name, fault)
    for _ in range(2):
        launches.clear()
        with pytest.warns(attnzoo.KernelWarning, match=f"{name} backend.*{message}") as caught:
            assert_right(device)
            assert_right(device)
        assert [each.category for each in caught].count(attnzoo.KernelWarning) == 1
        new_process()
    # The second process took the verdict from the disk, unless the fault might have passed.
    assert len(launches) == (fault is compile_error)
    assert message in faults(device)[0]
    with attnzoo.use_backend(name), pytest.raises(RuntimeError, match=f"{name} back.*{message}"):
        attend(device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a compiled kernel can't be patched")
def test_a_fault_that_many_kernels_share_is_one_warning(gpu_route, monkeypatch):
    from attnzoo.backends.triton import box_forward, runtime

    monkeypatch.setattr(box_forward, "dot", lambda a, b, acc: runtime.dot(a, b, acc) * 1.01)
    with pytest.warns(attnzoo.KernelWarning) as caught, attnzoo.explain_backends() as choices:
        assert_right(window=3, gradients=False)
        assert_right(window=5, gradients=False)
    assert [each.category for each in caught].count(attnzoo.KernelWarning) == 1
    assert len(faults()) == 2
    assert choices[0].backend == "portable" and "is wrong" in choices[0].declined["triton"]


def test_a_compiled_model_avoids_a_faulty_kernel(backend, monkeypatch):
    name, device = backend
    plant(monkeypatch, name, lambda y: y * 1.01)
    block, x = attnzoo.build("sliding", 8, window_size=3).to(device), torch.randn(1, 4, 5, 8)
    with pytest.warns(attnzoo.KernelWarning):
        found = torch.compile(block, fullgraph=True, backend="eager")(x.to(device))
    with attnzoo.use_backend("reference"):
        torch.testing.assert_close(found, block(x.to(device)), rtol=1e-4, atol=1e-7)


def run_with(backend, device, fault):
    """A whole process. It prints each warning, then how many kernels it launched."""
    settings.FASTEST_FIRST[device.type] = (backend, "portable")
    launches = plant(pytest.MonkeyPatch(), backend, globals()[fault])
    with warnings.catch_warnings(record=True, action="always", category=attnzoo.KernelWarning) as w:
        assert_right(device)
        with torch.no_grad():
            assert_right(device, window=5, gradients=False)
    print(*(x.message for x in w if x.category is attnzoo.KernelWarning), len(launches), sep="\n")


def segfault(y):
    ctypes.string_at(0)


def terminated(y):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def slow(y):
    time.sleep(0.3)
    return y


def child(backend, fault):
    return Child(run_with, *backend, fault, ATTNZOO_CACHE=os.environ["ATTNZOO_CACHE"])


def test_after_a_crash_the_next_runs_are_right(backend):
    assert child(backend, "segfault").wait() == -signal.SIGSEGV
    for _ in range(2):
        later = child(backend, "segfault")
        assert later.wait() == 0, later.err
        warning, launches = later.out.splitlines()
        assert "ended the process" in warning and "doctor --check" in warning and launches == "0"
    assert faults(backend[1]) == [verdicts.CRASHED]


def test_a_process_that_is_told_to_stop_has_not_crashed():
    assert child(("cpu", CPU), "terminated").wait() == -signal.SIGTERM
    assert_right()
    assert faults() == []


def test_processes_that_start_together_check_each_kernel_once():
    children = [child(("cpu", CPU), "slow") for _ in range(3)]
    assert [each.wait() for each in children] == [0] * 3
    calls, variants, runs_in_a_check = 2 * 3, 2, 2
    assert sum(int(each.out) for each in children) == calls + variants * runs_in_a_check


def test_a_stored_verdict_costs_no_launch_until_the_machine_or_source_changes(
    monkeypatch, new_process
):
    launches = plant(monkeypatch, "cpu", lambda y: y)
    checks = BACKENDS["cpu"].checks

    def checked():
        new_process()
        launches.clear()
        attend()
        return len(launches) > 1

    assert [checked(), checked()] == [True, False]
    monkeypatch.setattr(BACKENDS["cpu"], "checks", checks._replace(environment=lambda _: "other"))
    assert [checked(), checked()] == [True, False]
    monkeypatch.setattr(store, "_source_digest", lambda: "edited")
    assert [checked(), checked()] == [True, False]
    for file in verdicts.store_for("cpu", CPU).folder.glob("*.json"):
        file.write_bytes(file.read_bytes()[:20])
    assert [checked(), checked()] == [True, False]


def test_a_cache_that_cannot_be_written_still_gets_its_checks(monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    launches = plant(monkeypatch, "cpu", lambda y: y * 1.01)
    with pytest.warns(attnzoo.KernelWarning):
        assert_right()
        assert_right(window=5)
    assert len(launches) == 2


def test_a_check_leaves_no_trace_in_the_callers_state(monkeypatch):
    launches, saved = plant(monkeypatch, "cpu", lambda y: y), []
    before = torch.get_rng_state(), random.getstate(), signal.getsignal(signal.SIGTERM)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, attnzoo.explain_backends() as choices, torch.autocast("cpu"):
        attend()
    assert len(launches) == 3 and len(choices) == 1
    assert max(x.numel() for x in saved) == 4 * 5 * 8
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), signal.getsignal(signal.SIGTERM)) == before[1:]


def test_nothing_is_checked_or_launched_inside_a_capture(monkeypatch):
    launches = plant(monkeypatch, "cpu", lambda y: y)
    with monkeypatch.context() as patch, attnzoo.explain_backends() as choices:
        patch.setattr(verdicts, "_capturing", lambda device: True)
        assert_right()
    assert not launches and "CUDA graph" in choices[0].declined["cpu"]
    attend()
    assert len(launches) == 3


@pytest.mark.parametrize(("ours", "chosen"), [(0.9, "cpu"), (1.1, "portable")])
def test_where_torch_has_a_kernel_ours_serves_only_if_faster(ours, chosen, monkeypatch):
    plant(monkeypatch, "cpu", lambda y: y, "average_pool", rivals_torch=True)
    times = {BACKENDS["cpu"].kernels["average_pool"].run: ours, average_pool: 1.0}
    monkeypatch.setattr(trial.Trial, "_milliseconds", lambda _, function: times[function])
    with attnzoo.explain_backends() as choices:
        average_pool(torch.ones(1, 4, 4, 1, 8), 2)
        with attnzoo.use_backend("cpu"):
            average_pool(torch.ones(1, 4, 4, 1, 8), 2)
    assert [choice.backend for choice in choices] == [chosen, "cpu"]
    assert faults() == []


def test_a_kernel_that_raises_after_it_has_passed_gives_way_for_now(monkeypatch, new_process):
    attend()
    with monkeypatch.context() as patch, pytest.warns(attnzoo.KernelWarning, match="NameError"):
        launches = plant(patch, "cpu", compile_error)
        assert_right()
        assert_right()
    assert len(launches) == 1
    new_process()
    with attnzoo.use_backend("cpu"):
        attend()


def test_a_kernel_whose_compiler_was_interrupted_serves_the_next_process(monkeypatch, new_process):
    with monkeypatch.context() as patch, pytest.warns(attnzoo.KernelWarning):
        plant(patch, "cpu", compile_error)
        attend()
    new_process()
    assert len(faults()) == 1
    with attnzoo.use_backend("cpu"):
        attend()
    assert faults() == []


@torch.no_grad()
def test_averages_over_a_large_map_do_not_hide_a_fault_in_bfloat16(monkeypatch):
    @attnzoo.use_backend("portable")
    def blind_to_pooled_keys(q, k, v, bias, box, scale, grid, alpha):
        local = sliding_attention(q, k, v, box.rows.window, bias=bias, scale=scale)
        values = average_pool(v, grid)
        return attnzoo.ops.pooled_attention(q, 0 * values, values, scale, local, alpha)

    attnzoo.backend_status(CPU)
    cpu = BACKENDS["cpu"]
    monkeypatch.setitem(cpu.kernels, "tea_attention", Kernel(blind_to_pooled_keys))
    monkeypatch.setattr(cpu, "checks", cpu.checks._replace(input_size=lambda _: (2, 37, 53)))
    with pytest.warns(attnzoo.KernelWarning, match="tea_attention.*is wrong"):
        attnzoo.build("tea", 32, window_size=7).bfloat16()(torch.ones(1, 4, 4, 32).bfloat16())


def test_a_thread_that_outlives_the_main_one_gets_its_result():
    code = """
import threading, torch, attnzoo
def work():
    threading.main_thread().join()
    print(attnzoo.ops.average_pool(torch.ones(1, 4, 4, 1, 8), 1).sum().item())
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "8.0\n", done.stderr


def test_a_lack_of_memory_is_not_held_against_a_kernel(monkeypatch):
    def greedy(y):
        return torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="memory"):
        plant(patch, "cpu", greedy)
        attend()
    assert_right()
    assert faults() == []


def test_threads_that_meet_a_new_kernel_together_all_get_it():
    used, start = [], threading.Barrier(4)

    def work():
        start.wait()
        with attnzoo.record_backends() as backends:
            attend()
        used.append(backends)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert used == [{"cpu"}] * 4


def test_a_damaged_file_in_numbas_cache_is_compiled_again(monkeypatch, tmp_path):
    from numba import config

    from attnzoo.backends.cpu import pooled

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "numba"))
    x = torch.randn(1, 4, 4, 1, 8)

    def pool():
        monkeypatch.setattr(pooled._pool, "compiled", {})
        with attnzoo.use_backend("cpu"):
            torch.testing.assert_close(average_pool(x, 1), x.mean((1, 2), keepdim=True))

    pool()
    for pattern, kept in itertools.product(["*_pool*.nbi", "*_pool*.nbc"], [0, 0.5]):
        (file,) = (tmp_path / "numba").rglob(pattern)
        size = file.stat().st_size
        os.truncate(file, int(size * kept))
        pool()
        assert file.stat().st_size > 0.9 * size
