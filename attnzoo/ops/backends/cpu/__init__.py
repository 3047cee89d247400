import torch


def why_unavailable(device: torch.device) -> str | None:
    return "it has no kernels yet"
