from typing import Unpack

from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..registry import SYMMETRIES, register
from .group_layers import GroupLayer, OrientedWindows
from .heads import QKVOptions
from .qkv import QKVAttention


@register(
    "group",
    aliases=("gevit",),
    paper="Xu et al. 2023 (GE-ViT)",
    complexity="O(N·w²·|H|²)",
    symmetries=SYMMETRIES,
)
class GroupAttention(QKVAttention):
    """Lifts the map to its turns and flips, attends across them, and averages (GE-ViT).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        group: "d4" for rotations and flips, or "c4" for rotations alone.
        window_size: The window's side, an odd number.
        encoding: The position term: "gevit", or the earlier "gsa", which is not equivariant.
        form: "tied", a bias table that the group moves, or the paper's "literal" form.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        group: str = "d4",
        window_size: int = 7,
        encoding: str = "gevit",
        form: str = "tied",
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.group, self.window_size, self.encoding, self.form = group, window_size, encoding, form
        # The lift's projection would feed another, and the group layer's can follow the mean.
        self.lift = OrientedWindows(dim, self.num_heads, group, window_size, form, None)
        self.norm = nn.LayerNorm(dim)
        self.across = GroupLayer(
            dim,
            num_heads=self.num_heads,
            group=group,
            window_size=window_size,
            form=form,
            encoding=encoding,
            project=False,
        )

    @property
    def _symmetries(self) -> frozenset[str]:
        if self.encoding == "gsa":
            return frozenset({"translation"})
        return frozenset(SYMMETRIES if self.group == "d4" else {"translation", "rotation"})

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        lifted = self.lift(q, k, v, self.qkv).flatten(4)
        pooled = lifted.mean(3) + self.across_orientations(lifted).mean(3)
        return pooled.unflatten(3, q.shape[3:])

    @fusable
    def across_orientations(self, lifted: Tensor) -> Tensor:
        return self.across(self.norm(lifted))

    def _macs(self, height: int, width: int) -> int:
        layers = self.lift.macs(height, width) + self.across.macs(height, width)
        return self.macs_with(height, width, 0) + layers
