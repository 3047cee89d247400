"""TensorBoard's records. Its own writer has a thread, so no checkpoint could know what it wrote."""

import io
import time
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn

from attnzoo.counting import evaluating
from restorers.training.step import as_float

PREFIX = "events.out.tfevents."
SAMPLES, _LARGEST_SIDE = 3, 192

_TAGS = {"loss": "train/loss", "lr": "train/lr"}


def file_name() -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"{PREFIX}{time.time_ns()}"


def opening() -> bytes:
    return _record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def entry(line: Mapping[str, float], picture: np.ndarray | None) -> bytes:
    """A line of the log, with a picture if there is one."""
    tags = _TAGS | {key: key.replace("val_", "validation/") for key in line if "val_" in key}
    values = [Summary.Value(tag=tag, simple_value=line[key]) for key, tag in tags.items()]
    if picture is not None:
        png = io.BytesIO()
        Image.fromarray(picture).save(png, "png")
        height, width, channels = picture.shape
        image = Summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue()
        )
        values.append(Summary.Value(tag="samples/input, output, target", image=image))
    summary = Summary(value=values)
    return _record(Event(wall_time=time.time(), step=int(line["step"]), summary=summary))


@torch.no_grad()
def comparison(net: nn.Module, degraded: Tensor, clean: Tensor) -> np.ndarray:
    """A row for each sample: its input, the model's output and its target, as 8-bit RGB."""
    degraded, clean = as_float(degraded), as_float(clean)
    with evaluating(net):
        restored = net(degraded)
    first_view = nn.functional.interpolate(degraded[:, : clean.shape[1]], clean.shape[2:])
    columns = [x[..., :_LARGEST_SIDE, :_LARGEST_SIDE] for x in (first_view, restored, clean)]
    sheet = torch.cat(columns, 3).permute(0, 2, 3, 1).flatten(0, 1)
    sheet = sheet[..., :3] if sheet.shape[2] >= 3 else sheet[..., :1].expand(-1, -1, 3)
    return (sheet.nan_to_num().clamp(0, 1) * 255).round().byte().contiguous().cpu().numpy()


def _record(event: Event) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
