"""Attention as ONNX `Scan` loops, which hold the logits of only a few queries at a time.

Traced as it stands, attention would hold them all: gigabytes for sliding windows at 512×512, and
the square of the pixels for `global`. So the tracer sees opaque operators, translated here.
Attention between channels needs no loop, only another order of summation.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from onnxscript import FLOAT, INT64, graph, script
from onnxscript import opset18 as op
from onnxscript.values import Opset
from torch import Tensor

from attnzoo.backends.halo_tiles import tiled_axis
from attnzoo.dispatch import Kernel, use_kernels
from attnzoo.ops.box import Box, Span
from attnzoo.ops.channel import EPSILON, channel_weights

OPSET = op.version
QUERIES_AT_ONCE = 64


def _tiled(with_lse: bool) -> Any:
    """`with_lse` gives each head one more channel, which holds the log-sum-exp."""

    @script(Opset("with_lse" if with_lse else "this", 1))
    def _tiled_attention(
        q: FLOAT,
        k: FLOAT,
        v: FLOAT,
        table: FLOAT,
        query_ys: INT64,
        key_ys: INT64,
        bias_ys: INT64,
        place_y: INT64,
        query_xs: INT64,
        key_xs: INT64,
        bias_xs: INT64,
        place_x: INT64,
    ) -> FLOAT:
        """One row of tiles at a time. Its tensors are (B, heads, tiles, tokens, head_dim)."""
        queries = op.Transpose(q, perm=[0, 3, 1, 2, 4])
        keys = op.Transpose(k, perm=[0, 3, 1, 2, 4])
        values = op.Transpose(v, perm=[0, 3, 1, 2, 4])
        size, side = op.Shape(q, start=4), op.Shape(query_xs, start=1)
        tokens = op.Concat([0, 0, 0, -1], size, axis=0)
        # (heads, tiles, the table's row and the query's column as one axis, the key's column)
        by_column = op.Transpose(op.Gather(table, bias_xs, axis=2), perm=[0, 2, 1, 3, 4])
        bias_rows = op.Reshape(by_column, op.Concat([0, 0, -1], op.Shape(key_xs, start=1), axis=0))
        column = op.Unsqueeze(op.Range(0, op.Squeeze(side), 1), [1])
        pairs = op.Concat([0, 0], side * side, [-1], axis=0)

        @graph()
        def row(query_y, key_y, bias_y):  # noqa: ANN001, ANN202
            q_tiles = op.Gather(op.Gather(queries, query_y, axis=2), query_xs, axis=3)
            k_tiles = op.Gather(op.Gather(keys, key_y, axis=2), key_xs, axis=3)
            v_tiles = op.Gather(op.Gather(values, key_y, axis=2), key_xs, axis=3)
            q_tokens = op.Reshape(op.Transpose(q_tiles, perm=[0, 1, 3, 2, 4, 5]), tokens)
            k_tokens = op.Reshape(op.Transpose(k_tiles, perm=[0, 1, 3, 2, 4, 5]), tokens)
            v_tokens = op.Reshape(op.Transpose(v_tiles, perm=[0, 1, 3, 2, 4, 5]), tokens)
            bias = op.Gather(bias_rows, op.Unsqueeze(bias_y, [1]) * side + column, axis=2)
            logits = op.MatMul(q_tokens, op.Transpose(k_tokens, perm=[0, 1, 2, 4, 3]))
            biased = logits + op.Reshape(bias, pairs)
            mixed = op.MatMul(op.Softmax(biased), v_tokens)
            if with_lse:
                mixed = op.Concat(mixed, op.ReduceLogSumExp(biased, [-1]), axis=-1)
            return mixed

        rows = op.Scan(query_ys, key_ys, bias_ys, body=row, num_scan_inputs=3)
        tiles = op.Reshape(rows, op.Concat([0, 0, 0, 0], side, side, [-1], axis=0))
        ordered = op.Transpose(tiles, perm=[1, 0, 4, 3, 5, 2, 6])
        shape = op.Concat([0, -1], op.Size(query_xs) * [1], op.Shape(ordered, start=5), axis=0)
        return op.Gather(op.Gather(op.Reshape(ordered, shape), place_y, axis=1), place_x, axis=2)

    return _tiled_attention


@script()
def _chunked_attention(q: FLOAT, k: FLOAT, v: FLOAT) -> FLOAT:
    """All are (B, heads, tokens, head_dim)."""
    keys = op.Transpose(k, perm=[0, 1, 3, 2])
    count = op.Gather(op.Shape(q), 2)
    starts = op.Unsqueeze(op.Range(0, count, QUERIES_AT_ONCE), [1])
    chunks = op.Min(starts + op.Range(0, QUERIES_AT_ONCE, 1), count - 1)

    @graph()
    def chunk(index):  # noqa: ANN001, ANN202
        return op.MatMul(op.Softmax(op.MatMul(op.Gather(q, index, axis=2), keys)), v)

    parts = op.Transpose(op.Scan(chunks, body=chunk, num_scan_inputs=1), perm=[1, 2, 0, 3, 4])
    joined = op.Reshape(parts, op.Concat([0, 0, -1], op.Shape(q, start=3), axis=0))
    return op.Slice(joined, [0], op.Unsqueeze(count, [0]), [2])


TRANSLATIONS: dict[Any, Any] = {}


def _opaque(name: str, function: Any, more: int = 0) -> Any:
    """A torch operator that exists only to be traced. It returns q's shape, `more` wider."""
    inputs, path = function.to_function_proto().input, f"attnzoo_onnx::{name}"
    torch.library.define(path, f"({', '.join(f'Tensor {each}' for each in inputs)}) -> Tensor")
    torch.library.register_fake(path, lambda q, *_: q.new_empty(*q.shape[:-1], q.shape[-1] + more))
    operator = getattr(torch.ops.attnzoo_onnx, name).default
    TRANSLATIONS[operator] = function
    return operator


_TILED, _CHUNKED = _opaque("tiled", _tiled(False)), _opaque("chunked", _chunked_attention)
_TILED_WITH_LSE = _opaque("tiled_with_lse", _tiled(True), 1)


def attention_as_scans() -> AbstractContextManager[Any]:
    """For one trace, in which the layers share their tiles' indices."""
    axes: dict[tuple[Span, str], tuple[Tensor, ...]] = {}

    def axis(span: Span, length: int) -> tuple[Tensor, ...]:
        key = (span, str(length))  # a symbolic size has no hash
        if key not in axes:
            tiles = tiled_axis(span, length, torch.device("cpu"))
            bias_index = torch.where(tiles.seen, tiles.bias_index, span.bias_side)
            axes[key] = tiles.queries, tiles.keys, bias_index, tiles.place
        return axes[key]

    def box_attention(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        # One more row and column in the table stand for the keys that a query doesn't see.
        table = q.new_zeros(box.bias_shape(1)) if bias is None else bias
        table = F.pad(table, (0, 1, 0, 1), value=-torch.inf)
        inputs = (
            q * scale,
            k,
            v,
            table,
            *axis(box.rows, q.shape[1]),
            *axis(box.columns, q.shape[2]),
        )
        if not lse:
            return _TILED(*inputs), None
        both = _TILED_WITH_LSE(*inputs)
        return both[..., :-1], both[..., -1]

    return use_kernels(
        box_attention=Kernel(box_attention, _why_not_box),
        dense_attention=Kernel(_dense_attention, _why_not_dense),
        channel_attention=Kernel(_channel_attention),
    )


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    heads_first = (x.flatten(1, 2).transpose(1, 2) for x in (q * scale, k, v))
    return _CHUNKED(*heads_first).transpose(1, 2).unflatten(1, q.shape[1:3])


def _channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Any) -> Tensor:
    """Sums each row first: ONNX Runtime's one running sum over a large map loses digits."""
    products = (q.permute(0, 1, 3, 4, 2) @ k.transpose(2, 3)).sum(1)
    q_length, k_length = (x.square().sum(2).sum(1).sqrt().clamp(min=EPSILON) for x in (q, k))
    cosines = products / q_length[..., None] / k_length[:, :, None]
    return torch.einsum("bhij,byxhj->byxhi", channel_weights(cosines, temperature, bias), v)


def _why_not_box(q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, *_: Any) -> str | None:
    return None if box.plain and q.shape[4] == v.shape[4] else "its loop takes only square tiles"


def _why_not_dense(q: Tensor, k: Tensor, *_: Any) -> str | None:
    fixed = all(isinstance(side, int) for side in k.shape[1:3])
    return "a fixed number of keys takes linear memory as it is" if fixed else None
