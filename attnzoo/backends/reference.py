"""No fast paths: every operator runs as its definition. Attention is then quadratic."""

import torch


def why_unavailable(device: torch.device) -> None:
    return None
