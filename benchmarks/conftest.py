import gc
import os
import time

import pytest
import torch

import attnzoo
from attnzoo.backends.external import many_shapes
from attnzoo.devices import synchronize
from restorers.cuda_graphs import EAGER_CALLS
from restorers.devices import device_name, peak_memory

from . import timing
from .cases import DEVICE, ON_GPU
from .targets import OURS, SECTIONS, is_target

if "PYTEST_XDIST_WORKER" in os.environ:  # filling the compile caches, with a core for each worker
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)

_not_run = []


def pytest_configure(config):
    for name in ("ours", "peers", "targets", *SECTIONS):
        config.addinivalue_line("markers", f"{name}: selects these benchmarks")


def pytest_collection_modifyitems(items):
    for item in items:
        if case := _case(item):
            group = f"{case.section}: {case.work}, {case.pass_}"
            item.add_marker(pytest.mark.benchmark(group=group, timer=timing.clock))
            if is_target(DEVICE.type, *case[:3]):
                item.add_marker(pytest.mark.targets)


def _case(item):
    return item.callspec.params["case"] if "measure" in item.fixturenames else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """pytest-benchmark saves only what ran, and the report also says what didn't."""
    if call.when == "call" and call.excinfo and (case := _case(item)):
        error = call.excinfo.value
        reason = str(error) if call.excinfo.errisinstance(pytest.skip.Exception) else _failed(error)
        _not_run.append(case._asdict() | {"note": reason})
    return (yield)


def _failed(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"failed with {type(error).__name__}: {first_line[:200]}"


def pytest_benchmark_update_json(output_json):
    output_json["not_run"] = _not_run
    processor = output_json["machine_info"]["cpu"].get("brand_raw", "")
    output_json["device"] = {
        "name": device_name(DEVICE) if ON_GPU else f"{processor} {device_name(DEVICE)}".strip(),
        "kind": DEVICE.type,
        "torch": torch.__version__,
    }
    for entry in output_json["benchmarks"]:
        entry["params"] = None


@pytest.fixture(scope="session", autouse=True)
def _own_verdicts(tmp_path_factory):
    """Workers share the GPU, so their races against torch's kernels must not be kept."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setenv("ATTNZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolated(case):
    import torch._inductor.config as inductor

    torch.manual_seed(0)
    # A choice tuned while other workers shared the GPU must not outlive them.
    with timing.own_stream(), many_shapes(), inductor.patch(autotune_local_cache=False):
        yield
    torch.backends.cudnn.benchmark = False
    if case.section in ("models", "presets"):  # a model and its graph refer to each other
        gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def measure(benchmark, case):
    """Times the `Run` that `prepare` returns. A peer that fails is listed with its reason."""

    def timed(prepare, macs):
        call, mode = prepare()
        with attnzoo.record_backends() as backends:
            call()  # compiles
        synchronize(DEVICE)
        if benchmark.disabled:
            benchmark(lambda: None)  # or it warns that it went unused
            return
        start = time.perf_counter()
        peak = peak_memory(call, DEVICE)  # still eager: a replay would allocate nothing
        one_round, seconds = call, time.perf_counter() - start
        if ON_GPU:
            for _ in range(EAGER_CALLS):  # until a model has captured its own graph
                call()
            one_round, seconds = timing.gpu_round(call, capture=mode is None)
        benchmark.extra_info.update(
            case._asdict(),
            macs=macs,
            peak_mb=peak / 1e6,
            mode=mode() if mode else "graph" if ON_GPU else "eager",
            backend="+".join(sorted(backends)) if case.contender == OURS else "",
        )
        benchmark.pedantic(one_round, rounds=timing.round_count(seconds))

    def run(prepare, macs=None):
        try:
            timed(prepare, macs)
        except Exception as error:
            if case.contender == OURS:
                raise
            pytest.skip(_failed(error))

    return run
