"""Times a call: by the wall clock on a CPU, and by events around graph replays on a GPU."""

import math
import statistics
import time
from contextlib import nullcontext

import torch

from .cases import ON_GPU

ROUND_SECONDS = 0.02  # on a GPU, short calls are repeated to fill a round
MOST_CALLS = 200
BUDGET_SECONDS = 0.3 if ON_GPU else 1.5
SLOW_SECONDS = 5

_gpu_seconds = 0.0


def clock():
    """pytest-benchmark's timer. On a GPU, a round advances it by the time of one call."""
    return _gpu_seconds if ON_GPU else time.perf_counter()


def seconds(call, repeats=1):
    """The mean time of calls made back to back."""
    if not ON_GPU:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def own_stream():
    """A graph can't be captured on the default stream, nor can a backward pass that touches it."""
    return torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext()


def median_seconds(call):
    """A quick figure for a warm call, for when there are hundreds to compare."""
    if not ON_GPU:
        return seconds(call)
    replay = _captured(call, 10)
    return statistics.median(seconds(replay, 2) for _ in range(7)) / 10


def round_count(round_seconds):
    if round_seconds > SLOW_SECONDS:
        return 1
    return min(max(3, round(BUDGET_SECONDS / round_seconds)), 50)


def gpu_round(call, capture):
    """One round of a warm call, and how long that round takes."""
    calls = _calls_per_round(_captured(call, 1) if capture else call)
    # Within a graph, so that the host's launch of it is no part of a short call's time.
    replay, repeats = (_captured(call, calls), 1) if capture else (call, calls)

    def one_round():
        global _gpu_seconds
        _gpu_seconds += seconds(replay, repeats) * repeats / calls

    return one_round, seconds(replay, repeats) * repeats


def _calls_per_round(call):
    call()
    return min(math.ceil(ROUND_SECONDS / seconds(call)), MOST_CALLS)


def _captured(call, calls):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(calls):
                call()
    finally:
        torch.cuda.set_stream(stream)
    return graph.replay
