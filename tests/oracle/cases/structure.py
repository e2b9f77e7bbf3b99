"""Shapes, slices, padding, joins and look-ups."""

import numpy as np
import torch
from cases.case import Class, case, data, real, whole
from torch.nn import functional


def ids(*shape: int, count: int, low: int = 0) -> torch.Tensor:
    return whole(*shape, low=low, high=count)


CASES = [
    case(torch.clone, "identity", real(3, 4)),
    case(lambda x: x.reshape(4, -1), ".reshape", real(2, 3, 4), 4, -1),
    case(lambda x: x.reshape(6, 2, 2), Class("Reshape"), real(2, 3, 4), (6, 2, 2)),
    case(torch.flatten, "flatten", real(2, 3, 2)),
    case(lambda x: x.flatten(1), Class("Flatten"), real(4, 3, 2)),
    case(torch.squeeze, "squeeze", real(1, 3, 1, 2)),
    case(lambda x: x.squeeze(0), ".squeeze", real(1, 3, 1), 0),
    case(lambda x: x.unsqueeze(-2), ".unsqueeze", real(3, 2), -2),
    case(lambda x: x.transpose(0, 1), ".transpose", real(3, 2), 0, 1),
    case(lambda x: x.permute(2, 0, 1), ".transpose", real(2, 3, 4), 2, 0, 1),
    case(lambda x: x.permute(2, 1, 0), "transpose", whole(2, 3, 4)),
    case(lambda x: x.expand(2, -1, 4), ".expand", real(3, 1), 2, -1, 4),
    case(lambda x: x.tile(2, 1, 3), "tile", real(3, 2), (2, 1, 3)),
    case(lambda x: x.repeat_interleave(2, 0), ".repeat_interleave", real(3, 2), 2, dim=0),
    case(lambda x: x.repeat_interleave(2), "repeat", real(3, 2), 2),
    case(lambda x: x.roll((1, -7), (0, 1)), "roll", real(3, 5), (1, -7), (0, 1)),
    case(lambda x: x.roll(2), "roll", real(3, 2), 2),
    case(lambda x: x.flip(1), "flip", real(3, 4), 1),
    case(lambda x: x.tril(-1), "tril", real(2, 4, 3), -1),
    case(torch.triu, "triu", data(4, 4) > -1),
    case(lambda x: x.narrow(1, -3, 2), "narrow", real(3, 5), 1, -3, 2),
    case(lambda x: x[1:, :4:3], "strided_slice", real(3, 5, 2), (1, 0), (9, -1), (1, 3)),
    case(lambda x: x[1, ..., None, 1::2], "[]", real(3, 4, 6), 1, ..., None, slice(1, None, 2)),
    case(lambda x: x.flip(1)[:, 1::2], "[]", real(3, 6), slice(None), slice(-2, None, -2)),
    case(lambda x: x[:, 3:1], "[]", real(3, 6), slice(None), slice(3, 1)),
    case(lambda x, i: x[:, i], "[]", real(3, 5), slice(None), ids(2, 4, count=5, low=-5)),
    case(
        lambda x, i, j: x[i, :, j],
        "[]",
        real(3, 2, 4),
        ids(5, 1, count=3),
        slice(None),
        ids(2, count=4),
    ),
    case(
        lambda x: functional.pad(x, (1, 2, -1, 1), value=3),
        "pad",
        real(2, 3, 4),
        (1, 2, -1, 1),
        value=3,
    ),
    case(lambda x: np.pad(x, ((1, 0), (0, 2))), "pad", whole(3, 2), ((1, 0), (0, 2))),
    case(lambda x: np.pad(x, 4, "reflect"), "pad", whole(3, 2), 4, "reflect"),
    case(lambda x: functional.pad(x, (0, 1, 2, 0)), Class("Pad", ((2, 0), (0, 1))), real(3, 2)),
    *(
        case(lambda x, mode=mode: functional.pad(x, (2, 1), mode), "pad", real(3, 4), (2, 1), mode)
        for mode in ("reflect", "replicate", "circular")
    ),
    case(lambda *xs: torch.cat(xs, 1), "concat", [real(3, 1), real(3, 4), whole(3, 2)], axis=1),
    case(lambda *xs: torch.cat(xs), "cat", [real(1 + i % 2, 3) for i in range(11)]),
    case(lambda *xs: torch.stack(xs, -1), "stack", [real(3, 2), real(3, 2)], -1),
    case(lambda x: x.tensor_split(3, 1), "split", real(2, 6), 3, 1),
    case(lambda x: x.tensor_split([1, 1, -1]), "split", real(5, 3), [1, 1, -1]),
    case(lambda x: x.split(2), ".split", real(5, 3), 2),
    case(lambda x: x.split([1, 3], 1), ".split", real(3, 4), [1, 3], dim=1),
    case(lambda x: x.chunk(3), "chunk", real(7, 2), 3),
    case(lambda x: x.unbind(1), "unbind", real(4, 3), 1),
    case(functional.embedding, "embedding", ids(3, 4, count=5), real(5, 2)),
    case(lambda x, i: x[:, i.long()], Class("Gather", 1), real(2, 5, 3), ids(4, count=5).byte()),
    case(lambda x, i: x.index_select(0, i), "index_select", whole(5, 2), 0, ids(4, count=5)),
    case(lambda x, i: x[i], "gather", data(5) > 0, ids(4, count=5)),
    case(torch.take, "take", real(3, 4), ids(2, 3, count=12, low=-12)),
    case(lambda x, i: x.gather(1, i), ".gather", real(4, 5), 1, ids(3, 6, count=5)),
    case(lambda x, i: x.take_along_dim(i, 1), "take_along_axis", real(4, 5), ids(1, 3, count=5), 1),
    case(lambda i: functional.one_hot(i, 5), "one_hot", ids(3, 2, count=5), 5),
]
