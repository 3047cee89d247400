"""The small trained models inside the package. Each has a card beside its weights."""

from pathlib import Path

MODELS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.safetensors"))}


def default_model(scale: int | None) -> str:
    """What `restore` uses when it is given no model."""
    if scale is not None and scale < 2:
        raise ValueError(
            "the default models enlarge: pass a --scale above 1, or a --model, "
            "such as tea-tiny-denoise or a checkpoint"
        )
    return "tea-tiny-x2" if scale in (None, 2) else "tea-tiny-x4"
