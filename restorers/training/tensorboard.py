"""The log and pictures of samples, for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from attnzoo.counting import evaluating
from restorers.data.datasets import readable
from restorers.training.step import as_float

SAMPLES, _LARGEST_SIDE = 3, 192

_TAGS = {"loss": "train/loss", "lr": "train/lr"}


def open_writer(folder: Path, first_step: int) -> SummaryWriter:
    """TensorBoard forgets what the folder holds from `first_step` on."""
    if (name := readable(str(folder))) != str(folder):  # safetensors needs this too
        raise ValueError(f"{name} is not UTF-8, as a run's path must be: choose another --out")
    writer = SummaryWriter(str(folder), purge_step=first_step)
    # Its reader ignores a folder's first restart, and older files may hold none.
    restart = Event(session_log=SessionLog(status=SessionLog.START))
    writer.file_writer.add_event(restart, first_step)  # type: ignore[attr-defined]
    return writer


def write(writer: SummaryWriter, line: Mapping[str, float], picture: np.ndarray | None) -> None:
    """A line of the log, with a picture if there is one."""
    tags = _TAGS | {key: key.replace("val_", "validation/") for key in line if "val_" in key}
    for key, tag in tags.items():
        writer.add_scalar(tag, line[key], line["step"])
    if picture is not None:
        writer.add_image("samples/input, output, target", picture, line["step"], dataformats="HWC")
    writer.flush()  # before any checkpoint that counts this step as done


@torch.no_grad()
def comparison(net: nn.Module, degraded: Tensor, target: Tensor) -> np.ndarray:
    """A row for each sample: its input, the model's output and its target, as 8-bit RGB."""
    degraded, target = as_float(degraded), as_float(target)
    with evaluating(net):
        restored = net(degraded)
    first_view = nn.functional.interpolate(degraded[:, : target.shape[1]], target.shape[2:])
    columns = [x[..., :_LARGEST_SIDE, :_LARGEST_SIDE] for x in (first_view, restored, target)]
    sheet = torch.cat(columns, 3).permute(0, 2, 3, 1).flatten(0, 1)
    sheet = sheet[..., :3] if sheet.shape[2] >= 3 else sheet[..., :1].expand(-1, -1, 3)
    return (sheet.nan_to_num().clamp(0, 1) * 255).round().byte().contiguous().cpu().numpy()
