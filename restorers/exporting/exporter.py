"""`restorers.export`: one ONNX file for every image size, checked before it is written."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import attnzoo
from attnzoo.blocks.base import positive
from restorers.configs.fields import Names, Source
from restorers.files import write_atomically
from restorers.models import Restorer
from restorers.models.opening import open_model
from restorers.terminal import note
from restorers.user_blocks import failure_in_user_code

try:
    import onnxruntime

    from restorers.exporting.translation import INPUT, OPSET, translated
except ModuleNotFoundError as missing:
    raise ValueError(f"export needs {missing.name}: pip install 'attnzoo[onnx]'") from missing

TOLERANCE = 1e-3  # a quarter of an 8-bit level: far above rounding, and below a wrong graph
NOISE = 5e-5  # far more than rounding, and too little to move a smooth model by the tolerance

_CHECKED = ((1, 37, 53), (3, 32, 16))
_ONE_SIZE = "Try one size, as with --size 256x256"


@dataclass(frozen=True)
class Exported:
    path: Path
    opset: int
    difference: float
    """The largest between ONNX Runtime's images and PyTorch's, on the trial inputs."""


def export(
    model: torch.nn.Module | Source,
    path: Source,
    *,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
    blocks: Names = None,
) -> Exported:
    """Write a restorer as ONNX, for any batch and image size, if ONNX Runtime agrees with it.

    Args:
        model: A restorer, or anything that `load` opens.
        path: The .onnx file.
        size: The (height, width) of the one image that the file takes instead, as for TensorRT.
        overwrite: Whether to replace an earlier one.
        blocks: As for `load`.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ValueError(f"the output must be a file whose name ends in .onnx, not {path}")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite to replace it")
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise ValueError(f"size must be (height, width), not {size!r}")
        size = positive("the height", size[0]), positive("the width", size[1])
    opened = open_model(model, blocks=blocks, default_scale=1)
    net = opened.to(torch.device("cpu"), copy=True).net.eval()
    if not isinstance(net, Restorer):
        raise ValueError(
            f"can't export a {type(net).__name__}: it is not from restorers.build or restorers.load"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    note("Exporting, which takes a few seconds for each kind of layer")
    with torch.no_grad():
        content = _translated(net, size)
        # On small images, compiling the kernels would take longer than all the rest.
        with nullcontext() if size else attnzoo.use_backend("portable"):
            difference = _checked(content, net, size)
    write_atomically(path, content)
    return Exported(path, OPSET, difference)


def _translated(net: Restorer, size: tuple[int, int] | None) -> bytes:
    try:
        return translated(deepcopy(net), size).SerializeToString()
    except Exception as error:
        if size:
            raise ValueError(f"the model can't be exported: {_cause(error)}") from error
        raise ValueError(
            f"the model can't be exported for every size: {_cause(error)}. {_ONE_SIZE}"
        ) from error


def _checked(content: bytes, net: Restorer, size: tuple[int, int] | None) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure comes as an exception too
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    generator, differences = torch.Generator().manual_seed(0), []
    advice = "" if size else f" {_ONE_SIZE}"
    for batch, height, width in [(1, *size)] if size else _CHECKED:
        image = torch.rand(batch, net.in_channels, height, width, generator=generator)
        wanted = net(image)
        if not wanted.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        try:
            found = torch.from_numpy(session.run(None, {INPUT: image.numpy()})[0])
            errors = (found - wanted).abs()
        except Exception as error:
            raise ValueError(
                f"the exported model fails at {width}×{height}: {_cause(error)}.{advice}"
            ) from error
        differences.append(errors.max().item())
        limit = TOLERANCE * max(1, wanted.abs().max().item())
        if differences[-1] <= limit:
            continue
        jumps = _jumps(net, image, wanted, generator)
        if not (jumps.max() > limit and errors.mean() <= jumps.mean()):
            raise ValueError(
                f"the exported model differs from PyTorch by {differences[-1]:.2g} at {width}×"
                f"{height}. Does a block branch on its map's size, or draw random numbers?{advice}"
            )
        note(f"At {width}×{height}, some pixels differ because rounding decides a near tie")
    return max(differences)


def _jumps(net: Restorer, image: Tensor, wanted: Tensor, generator: torch.Generator) -> Tensor:
    """How far faint noise moves the output: far, where a block such as `topk` makes choices."""
    if not torch.equal(net(image), wanted):  # it is random, which excuses nothing
        return torch.zeros_like(wanted)
    return (net(image + NOISE * torch.randn(image.shape, generator=generator)) - wanted).abs()


def _cause(error: BaseException) -> str:
    if in_block := failure_in_user_code(error):
        return in_block.partition("\n")[0].rstrip(".")
    while error.__cause__:
        error = error.__cause__
    if "Constraints violated" in str(error):
        return "its code turns the image's shape into plain numbers"
    return " ".join(str(error).split())[:300].rstrip(".")
