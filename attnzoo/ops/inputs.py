"""The check of q, k and v for operators whose keys may lie on a map of any size."""

from torch import Tensor

from .precision import compute_dtype


def checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three inputs, cast as autocast would cast them."""
    if not (
        q.ndim == k.ndim == v.ndim == 5
        and k.shape[:4] == v.shape[:4]
        and (q.shape[0], *q.shape[3:]) == (k.shape[0], *k.shape[3:])
        and q.shape[4] > 0
    ):
        raise ValueError(
            "q, k and v must be (B, H, W, heads, head_dim), with one B and heads, one head_dim in "
            f"q and k, and one map in k and v, not {[tuple(x.shape) for x in (q, k, v)]}"
        )
    q, k, v = q.to(compute_dtype(q)), k.to(compute_dtype(k)), v.to(compute_dtype(v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v need one float type, not {q.dtype}, {k.dtype}, {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v need one device, not {q.device}, {k.device}, {v.device}")
    return q, k, v
