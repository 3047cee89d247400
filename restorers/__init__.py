"""Image restorers built on attnzoo's blocks, with their training, scoring and ablation.

The names are imported on first use, so that the command line starts without torch.
"""

# ruff: noqa: F401
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restorers.ablation.runner import ablate
    from restorers.acceleration import optimize
    from restorers.data.downloads import download
    from restorers.diagnostics.runner import diagnose
    from restorers.evaluation.profiling import profile
    from restorers.evaluation.scoring import evaluate
    from restorers.models import build
    from restorers.models.checkpoint import load, save
    from restorers.restoring.runner import restore
    from restorers.training.trainer import train

_MODULES = {
    "ablate": "ablation.runner",
    "build": "models",
    "diagnose": "diagnostics.runner",
    "download": "data.downloads",
    "evaluate": "evaluation.scoring",
    "load": "models.checkpoint",
    "optimize": "acceleration",
    "profile": "evaluation.profiling",
    "restore": "restoring.runner",
    "save": "models.checkpoint",
    "train": "training.trainer",
}
__all__ = [*_MODULES, "export"]


def export(
    model: Any, path: str | PathLike[str], *, size: tuple[int, int] | None = None, **options: Any
) -> Any:
    """Write a model for other programs, in the format that the file's name asks for.

    Args:
        model: A restorer, or anything that `load` opens.
        path: .pth or .safetensors for the weights in their original layout, or .onnx.
        size: For ONNX, the (height, width) of the one image that it takes. By default any.
        **options: `overwrite`, whether to replace an earlier file; `blocks`, as for `load`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pth", ".safetensors") or Path(path).expanduser().is_dir():
        raise ValueError(
            f"the output must be a file whose name ends in .onnx, .pth or .safetensors, not {path}"
        )
    if suffix == ".onnx":
        from restorers.exporting.exporter import export as export_onnx

        return export_onnx(model, path, size=size, **options)
    if size is not None:
        raise ValueError(f"a size is only for .onnx: weights in a {suffix} file take any")
    from restorers.models.original_layout import export_weights

    return export_weights(model, path, **options)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
