"""One optimisation step, whole, so that a GPU can replay it as a single CUDA graph."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from restorers.acceleration import auto_precision
from restorers.cuda_graphs import Graphed, GraphStatus
from restorers.losses import LOSSES
from restorers.training.recomputing import recompute_layers


def as_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


class TrainingStep:
    """A loss, AdamW and an EMA of the weights, for a model on its device.

        step = TrainingStep(net)
        loss = step(degraded, target, lr=2e-4, ema=0.999)  # (B, C, H, W), uint8 or floats

    Args:
        net: The model, which is trained in place.
        loss: A key of `LOSSES`.
        betas, weight_decay: AdamW's.
        clip_norm: The largest norm of the whole gradient.
        accelerate: If false, there is no graph, and a precision of "auto" is float32.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on a GPU that has it.
        accumulate: In how many passes a batch goes through the model.
        recompute: Whether layers use gradient checkpointing.
        processes: How many share each batch.
        cuda_graphs: Whether a GPU may replay the step from a graph.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        loss: str = "l1",
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        accelerate: bool = True,
        precision: str = "auto",
        accumulate: int = 1,
        recompute: bool = False,
        processes: int = 1,
        cuda_graphs: bool = True,
    ) -> None:
        self.net = net.train()
        self._weights = {name: p for name, p in net.named_parameters() if p.requires_grad}
        self._ema_weights = {name: p.detach().clone() for name, p in self._weights.items()}
        self._device = next(net.parameters()).device
        self._loss = LOSSES[loss]().to(self._device)
        if precision == "auto":
            precision = auto_precision(self._device) if accelerate else "float32"
        # A replay sees no Python numbers, so what changes between steps lives on the device.
        self._lr = torch.zeros((), device=self._device)
        self._ema = torch.zeros((), device=self._device)
        self._clip_norm = clip_norm
        self._optimizer = torch.optim.AdamW(
            self._weights.values(),
            lr=self._lr,
            betas=betas,
            weight_decay=weight_decay,
            fused=True,
            capturable=self._device.type == "cuda",
        )
        self._mixed = precision == "bfloat16"
        self._accumulate, self._processes = accumulate, processes
        if recompute:
            recompute_layers(net)
        self._share = 1.0
        self._parallel = None
        if processes > 1:
            # The search also fixes the order of DDP's sums, so a resumed run rounds the same way.
            self._parallel = DistributedDataParallel(net, find_unused_parameters=True)
        modules = {"model": net, "loss": self._loss}
        self._graphed = Graphed(self._update, modules, self._updated, may_draw=not recompute)
        if not (cuda_graphs and accelerate):
            self._graphed.refusal = "cuda_graphs is off"
        elif processes > 1:
            self._graphed.refusal = "DDP looks for unused weights on the host"

    @property
    def graph_status(self) -> GraphStatus:
        """Why the last step had no graph, and its graph's error."""
        return self._graphed.status

    @property
    def mode(self) -> str:
        """How the last step ran: "graph" or "eager"."""
        return self.graph_status.mode

    def __call__(
        self, degraded: Tensor, target: Tensor, lr: float, ema: float = 0.999, share: float = 1.0
    ) -> Tensor:
        """Returns this process's term of the batch's mean loss, without waiting for the device.

        Args:
            degraded, target: The inputs, and their ground truth.
            lr, ema: This step's learning rate, and the decay of its EMA.
            share: The fraction of the whole batch that this process has.
        """
        self._lr.fill_(lr)
        self._ema.fill_(ema)
        if share != self._share:
            self._share = share
            self._graphed.reset()
        return self._graphed(degraded, target)

    def release(self) -> None:
        """Give up the graph, which holds all of a step's memory. Later steps capture another."""
        self._optimizer.zero_grad(set_to_none=True)
        self._graphed.reset()

    def _updated(self) -> dict[str, list[Tensor]]:
        groups = {"the EMA": list(self._ema_weights.values())}
        for state in self._optimizer.state.values():
            for key, value in state.items():
                groups.setdefault(f"AdamW's {key}", []).append(value)
        return groups

    def _backward(self, degraded: Tensor, target: Tensor, weight: float, last: bool) -> Tensor:
        model = self.net if self._parallel is None else self._parallel
        with nullcontext() if last or self._parallel is None else self._parallel.no_sync():
            # Cached casts would outlive a graph's capture, and go stale.
            with torch.autocast(
                self._device.type, torch.bfloat16, self._mixed, cache_enabled=False
            ):
                restored = model(as_float(degraded))
            loss = self._loss(restored.float(), as_float(target)) * weight
            (loss * self._processes).backward()  # DDP takes the mean, and this wants the sum
        return loss.detach()

    def _update(self, degraded: Tensor, target: Tensor) -> Tensor:
        self._optimizer.zero_grad(set_to_none=True)
        passes = min(self._accumulate, len(target))
        parts = zip(degraded.tensor_split(passes), target.tensor_split(passes), strict=True)
        losses = [
            self._backward(inputs, targets, len(targets) / len(target) * self._share, n == passes)
            for n, (inputs, targets) in enumerate(parts, 1)
        ]
        weights: list[Tensor] = list(self._weights.values())
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(weights, self._clip_norm, foreach=True)
        self._optimizer.step()
        with torch.no_grad():
            # Not _foreach_lerp_, which would read a tensor's weight back to the host.
            averages = list(self._ema_weights.values())
            torch._foreach_sub_(averages, weights)
            torch._foreach_mul_(averages, self._ema)
            torch._foreach_add_(averages, weights)
        return torch.stack(losses).sum()

    def ema_weights(self) -> dict[str, Tensor]:
        """The model's state dict, with each trained weight replaced by its EMA."""
        average_of = {id(p): self._ema_weights[name] for name, p in self._weights.items()}
        state = self.net.state_dict(keep_vars=True)
        return {name: average_of.get(id(value), value).detach() for name, value in state.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """All that the next step depends on, as a flat mapping for safetensors."""
        state = {f"net/{name}": value for name, value in self.net.state_dict().items()}
        for name, weight in self._weights.items():
            state[f"average/{name}"] = self._ema_weights[name]
            for key, value in self._optimizer.state.get(weight, {}).items():
                state[f"{key}/{name}"] = value
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Call this before the first step: a captured graph keeps the tensors it saw."""
        self.net.load_state_dict({name: state[f"net/{name}"] for name in self.net.state_dict()})
        for name, weight in self._weights.items():
            self._ema_weights[name].copy_(state[f"average/{name}"])
            if f"step/{name}" in state:  # absent for a weight that never had a gradient
                # The fused update needs its moments laid out in memory as the weight is.
                self._optimizer.state[weight] = {
                    "step": state[f"step/{name}"].to(self._device, copy=True),
                    "exp_avg": torch.empty_like(weight).copy_(state[f"exp_avg/{name}"]),
                    "exp_avg_sq": torch.empty_like(weight).copy_(state[f"exp_avg_sq/{name}"]),
                }
