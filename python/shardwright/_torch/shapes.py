"""Views, slices, joins and padding."""

from typing import Any

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, same_as, translates

same_as("permute", ops.permute, 2)
same_as("transpose.int", ops.swapaxes, 3)
same_as("repeat", ops.tile, 2)
same_as("tril", ops.tril, 2)
same_as("triu", ops.triu, 2)
same_as("flip", lambda x, dims: ops.flip(x, dims) if dims else x, 2)
same_as("split_with_sizes", ops.split_with_sizes, 3)
same_as("stack", ops.stack, 2)
same_as("repeat_interleave.self_int", ops.repeat_interleave, 3)


@translates("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def reshape(n: Use, x: Tensor, *_: Any) -> Tensor:
    return x if x.shape == n.shape else ops.reshape(x, n.shape)


@translates("expand")
def expand(n: Use, x: Tensor, *_: Any) -> Tensor:
    return x if x.shape == n.shape else ops.broadcast_to(x, n.shape)


@translates("roll")
def roll(n: Use, x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    return ops.roll(x, shifts, dims or None)


def _at(x: Tensor, dim: int, subscript: Any) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (subscript,)]


@translates("select.int")
def select(n: Use, x: Tensor, dim: int, index: int) -> Tensor:
    return _at(x, dim, index)


@translates("slice.Tensor")
def sliced(n: Use, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x if x.shape == n.shape else _at(x, dim, slice(start, end, step))


@translates("slice_scatter")
def with_slice(
    n: Use, x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Any:
    places = range(x.shape[dim])[start:end:step]
    if not places:
        return x
    if step > 1:
        return ops.index_copy(x, dim, n.graph.constant(list(places)), source)
    parts = [_at(x, dim, slice(places.start)), source, _at(x, dim, slice(places.stop, None))]
    return joined(n, parts, dim)


@translates("select_scatter")
def with_element(n: Use, x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return with_slice(n, x, ops.unsqueeze(source, dim), dim, index, index + 1, 1)


@translates("cat")
def joined(n: Use, parts: list[Tensor], dim: int) -> Tensor:
    """PyTorch lets a part that is empty have any shape."""
    parts = [n.typed(part) for part in parts if part.size > 0] or parts
    return parts[0] if len(parts) == 1 else ops.cat(parts, dim)


@translates("pad", is_layer=True)
def pad(n: Use, x: Tensor, widths: list[int], mode: str, value: float | None) -> Tensor:
    return ops.pad(x, widths, mode, value)


@translates("constant_pad_nd", is_layer=True)
def pad_with(n: Use, x: Tensor, widths: list[int], value: float) -> Tensor:
    return ops.pad(x, widths, "constant", value)


@translates("diagonal")
def diagonal(n: Use, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    pair = [first % x.ndim, second % x.ndim]
    x = ops.permute(x, [dim for dim in range(x.ndim) if dim not in pair] + pair)
    start, step = max(offset, 0) - min(offset, 0) * x.shape[-1], x.shape[-1] + 1
    return ops.flatten(x, -2)[..., start : start + n.shape[-1] * step : step]


@translates("unfold")
def windows(n: Use, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    dim %= x.ndim
    places = ops.unsqueeze(n.graph.arange(n.shape[dim]), 1) * step + n.graph.arange(size)
    order = [*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1]
    return ops.permute(ops.index_select(x, dim, places), order)
