"""Reading and writing by tensors of indices."""

import math
from typing import Any

import torch

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, require, same_as, translates

same_as("gather", ops.gather_elements, 3)
same_as("scatter.src scatter.value", ops.scatter, 4)
same_as("scatter_add", ops.scatter_add, 4)
same_as("scatter_reduce.two", ops.scatter_reduce, 6)
same_as("index_copy", ops.index_copy, 4)
same_as("index_reduce", ops.index_reduce, 6)


@translates("index_select")
def index_select(n: Use, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.index_select(x, dim, index if index.ndim else ops.reshape(index, 1))


@translates("index_add")
def index_add(n: Use, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    return ops.index_add(x, dim, index, source if alpha == 1 else source * alpha)


@translates("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(n: Use, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """A place that is named twice is filled once, so it gives the value one gradient."""
    size = x.shape[dim] if x.ndim else 1
    places = ops.WrapIndices(size)(ops.reshape(index, index.size))
    named = ops.index_add(n.graph.full(size, 0), 0, places, 1) > 0
    column = (size,) + (1,) * (x.ndim - 1 - dim % x.ndim) if x.ndim else ()
    return ops.where(ops.reshape(named, column), n.typed(value), x)


@translates("one_hot")
def one_hot(n: Use, ids: Tensor, _: int) -> Tensor:
    return ops.one_hot(ids, n.shape[-1])


def _counts_along(index: Any, size: int) -> bool:
    """Whether it is arange(size), with any dimensions of size 1 around it."""
    is_line = isinstance(index, torch.Tensor) and index.numel() == size == max(index.shape or [1])
    return is_line and index.dtype != torch.bool and index.flatten().tolist() == list(range(size))


@translates("index.Tensor", sees_constants=True)
def index(n: Use, x: Any, indices: list[Any]) -> Any:
    """Models often index by arange(batch), which as a look-up would tie the samples together."""
    x = n.tensor(x)
    whole = [_counts_along(one, size) for one, size in zip(indices, x.shape, strict=False)]
    if all(whole):
        dims = [list(one.shape).index(one.numel()) - one.ndim for one in indices if one.numel() > 1]
        if dims == sorted(set(dims)):
            return ops.reshape(x, n.shape)
    shapes = [getattr(one, "shape", None) for one in indices]
    if whole[0] and shapes == [x.shape[:1]] * 2:
        rows = ops.reshape(n.tensor(indices[1]), x.shape[:1] + (1,) * (x.ndim - 1))
        return ops.squeeze(ops.take_along_axis(x, rows, 1), 1)
    return x[tuple(slice(None) if one is None else one for one in _subscripts(n, indices))]


def _subscripts(n: Use, indices: list[Any]) -> list[Any]:
    """A mask that is a constant becomes the places where it is true."""
    found: list[Any] = []
    for one in indices:
        is_mask = isinstance(one, torch.Tensor) and one.dtype == torch.bool
        found += map(n.tensor, one.nonzero(as_tuple=True) if is_mask else [one])
    return found


@translates("index_put", sees_constants=True)
def index_put(n: Use, x: Any, indices: list[Any], values: Any, accumulate: bool) -> Tensor:
    x, values = n.tensor(x), n.tensor(values)
    given = {dim: one for dim, one in enumerate(_subscripts(n, indices)) if one is not None}
    dims, first = list(given), min(given)
    if any(one.dtype == "bool" for one in given.values()):
        require(len(dims) == 1 and values.size == 1, "a mask can only be given one number")
        mask, value = given[first], ops.reshape(values, ())
        mask = ops.reshape(mask, mask.shape + (1,) * (x.ndim - first - mask.ndim))
        return ops.where(mask, x + value if accumulate else value, x)
    # As in NumPy, indexed dimensions that are not neighbours go to the front.
    axis = first if dims == list(range(first, first + len(dims))) else 0
    others = [dim for dim in range(x.ndim) if dim not in dims]
    order = others[:axis] + dims + others[axis:]
    moved = ops.permute(x, order)
    before, after = moved.shape[:axis], moved.shape[axis + len(dims) :]
    place: Any = 0
    for dim, one in given.items():
        own = ops.WrapIndices(x.shape[dim])(one)
        place = ops.where(own < 0, -1, own + place * x.shape[dim])
    rows = ops.broadcast_to(values, before + place.shape + after)
    written = ops.index_reduce(
        ops.reshape(moved, (*before, math.prod(x.shape[dim] for dim in dims), *after)),
        axis,
        ops.reshape(place, place.size),
        ops.reshape(rows, (*before, place.size, *after)),
        "sum" if accumulate else "none",
    )
    return ops.permute(ops.reshape(written, moved.shape), list(map(order.index, range(x.ndim))))


@translates("embedding", is_layer=True)
def embedding(n: Use, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, _: bool) -> Any:
    require(not by_frequency, "scale_grad_by_freq")
    rows = n.named(ops.embedding(ids, table))
    if padding < 0:
        return rows
    return ops.where(ops.unsqueeze(ids == padding, -1), ops.detach(rows), rows)


@translates("_embedding_bag _embedding_bag_forward_only", is_layer=True, sees_constants=True)
def lowered_embedding_bag(n: Use, *arguments: Any) -> Any:
    """Here a negative padding_idx means none, where otherwise it counts from the end."""
    *others, padding = arguments
    return embedding_bag(n, *others, None if padding < 0 else padding)


@translates("embedding_bag.padding_idx", is_layer=True, sees_constants=True)
def embedding_bag(n: Use, table: Any, ids: Any, offsets: Any, *settings: Any) -> Tensor:
    """PyTorch flattens bags of one size. They get their batch back, so it can be sharded."""
    by_frequency, mode, _, weights, with_end, padding = settings
    require(not by_frequency, "scale_grad_by_freq")
    table, ids, weights = map(n.tensor, (table, ids, weights))
    how: dict[str, Any] = {"mode": ("sum", "mean", "max")[mode]}
    how |= {"padding_idx": padding} if padding is not None else {}
    bags = n.shape[0]
    if isinstance(offsets, torch.Tensor) and bags > 0 and ids.size % bags == 0 < ids.size:
        even = torch.arange(len(offsets)) * (ids.size // bags)
        if offsets.tolist() == even.tolist():
            weights = None if weights is None else ops.reshape(weights, (bags, -1))
            ids = ops.reshape(ids, (bags, -1))
            return ops.embedding_bag(ids, table, per_sample_weights=weights, **how)
    return ops.embedding_bag(
        ids,
        table,
        n.tensor(offsets),
        per_sample_weights=weights,
        include_last_offset=with_end,
        **how,
    )
