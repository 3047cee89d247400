"""Any module from images to images, run without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from attnzoo.counting import evaluating
from attnzoo.devices import is_out_of_memory
from attnzoo.symmetry import relative_error
from restorers.devices import Device, pick_device, true_float32
from restorers.models.opening import open_model
from restorers.user_blocks import failure_in_user_code

_TRIAL_SIDE = 32


class Probe:
    """Runs a module in eval mode, in float32, or in float64 if its weights or `double` say so.

    The module is copied if it would have to be moved or cast. `channels` are those of its input.
    """

    @torch.inference_mode(False)  # a copy made in that mode could have no gradients
    def __init__(
        self,
        net: nn.Module,
        device: Device = None,
        channels: int | None = None,
        double: bool = False,
    ) -> None:
        model = open_model(net, default_scale=1)
        first = next(iter(model.weights), torch.empty(0))
        self.dtype = torch.float64 if double or first.dtype == torch.float64 else torch.float32
        self.device = first.device if device is None else pick_device(device)
        self.net = model.to(self.device, self.dtype).net
        self.channels, self.scale = self._channels_and_scale(channels or model.in_channels)
        self.model = replace(model, net=self.net, scale=self.scale, in_channels=self.channels)

    def __call__(self, images: Tensor) -> Tensor:
        try:
            with measuring(self.net, self.device):
                # A copy, since a model may write to its input.
                result = self.net(images.to(self.device, self.dtype, copy=True))
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"the model fails on an input of shape {tuple(images.shape)}: "
                f"{failure_in_user_code(error) or error}. It must take several sizes: if only "
                "multiples of its stride, give another size or patch_size. "
                "If it takes other channels, pass channels="
            ) from error
        if isinstance(result, Tensor) and not result.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        return result

    @torch.no_grad()
    def try_out(self, channels: int) -> Tensor:
        side = _TRIAL_SIDE
        return self(torch.linspace(0, 1, channels * side**2).view(1, channels, side, side))

    def is_random(self) -> bool:
        first, second = (self.try_out(self.channels) for _ in range(2))
        return relative_error(first, second) > 1e-4

    def _channels_and_scale(self, channels: int | None) -> tuple[int, int]:
        failures = []
        for count in [channels] if channels else [3, 1]:
            try:
                output = self.try_out(count)
            except ValueError as error:
                failures.append(error)
            else:
                return count, _scale(output)
        raise failures[0]


Model = nn.Module | Probe


def probed(model: Model) -> Probe:
    return model if isinstance(model, Probe) else Probe(model)


@contextmanager
def measuring(net: nn.Module, device: torch.device) -> Iterator[None]:
    with evaluating(net), true_float32(device):
        yield


def _scale(output: object) -> int:
    if isinstance(output, Tensor) and output.ndim == 4:
        scale = output.shape[2] // _TRIAL_SIDE
        if scale and output.shape[2:] == (scale * _TRIAL_SIDE,) * 2:
            return scale
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise ValueError(
        "the model must turn (B, C, H, W) images into one tensor of images a whole number of times "
        f"as large, but for {_TRIAL_SIDE}×{_TRIAL_SIDE} it gave {found}"
    )
