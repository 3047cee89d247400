"""Each row's cost. A user's block is also timed compiled, since ours come with kernels."""

from dataclasses import asdict
from typing import Any

import torch

from attnzoo.registry import BUILT_IN
from restorers.ablation.config import AblationConfig
from restorers.evaluation.cost import latency_ms, restorer_cost
from restorers.models.checkpoint import FINAL
from restorers.models.opening import open_model
from restorers.terminal import note
from restorers.training.run import Run


def row_cost(study: AblationConfig, run: Run, device: torch.device) -> dict[str, Any]:
    size = (study.latency_size, study.latency_size)
    cost = asdict(restorer_cost(open_model(run.folder / FINAL), size, device))
    if not (study.compile and run.user_blocks):
        return cost
    net: Any = open_model(run.folder / FINAL).net.to(device).eval()
    # The blocks alone, so that the rest of the model runs as in every other row.
    layers = [layer for layer in net.layers() if type(layer.attn) not in BUILT_IN]
    for layer in layers:
        layer.attn = torch.compile(layer.attn, dynamic=False)
    if layers:
        note(f"Compiling {run.label}, to time it that way too")
        try:
            image = torch.rand(1, net.in_channels, *size, generator=torch.Generator())
            cost["compiled_latency_ms"] = latency_ms(net, image.to(device))
        except Exception as error:  # as without a C++ compiler; the scores still stand
            note(f"{run.label} could not be compiled: {str(error).strip().splitlines()[0]}")
    return cost
