"""Writing by ids, and bags of embeddings."""

import torch
from cases.case import Case, case, real, whole
from torch.nn import functional

DISTINCT = torch.tensor([[3, 0], [1, 2], [0, 3]])
REPEATED = torch.tensor([[3, 0, 3], [1, 1, 1]])
IDS = torch.tensor([4, 0, 2, 4, 1, 2])


def reduced(how: str, **options) -> Case:
    def oracle(x, index, source):
        return x.scatter_reduce(1, index, source, how, **options)

    return case(oracle, "scatter_reduce", real(3, 4), 1, REPEATED, real(2, 3), how, **options)


def bag(*tensors, **options) -> Case:
    def oracle(*xs):
        return functional.embedding_bag(*xs, **options)

    return case(oracle, "embedding_bag", *tensors, **options)


CASES = [
    case(lambda x, i, s: x.scatter(1, i, s), "scatter", real(3, 4), 1, DISTINCT, real(3, 2)),
    case(lambda x, i: x.scatter(0, i, 2.5), ".scatter", real(4, 3), 0, REPEATED, 2.5),
    case(lambda x, i, s: x.scatter(1, i, s), "scatter", whole(2, 4), 1, REPEATED, whole(2, 3)),
    case(
        lambda x, i, s: x.scatter_add(0, i, s), "scatter_add", real(4, 3), 0, REPEATED, real(2, 3)
    ),
    reduced("amax"),
    reduced("amin", include_self=False),
    reduced("mean"),
    reduced("sum", include_self=False),
    case(lambda x, i, s: x.index_add(1, i, s), "index_add", real(2, 5), 1, IDS, real(2, 6)),
    case(lambda x, i, s: x.index_copy(0, i, s), "index_copy", real(5, 2), 0, IDS[:3], real(3, 2)),
    *(bag(IDS.reshape(2, 3), real(5, 4), mode=mode) for mode in ("sum", "mean", "max")),
    *(bag(REPEATED, real(5, 4), mode=mode, padding_idx=1) for mode in ("mean", "max")),
    case(
        lambda i, table, w: functional.embedding_bag(i, table, mode="sum", per_sample_weights=w),
        "embedding_bag",
        REPEATED,
        real(5, 4),
        "sum",
        real(2, 3),
    ),
    *(bag(IDS, real(5, 4), torch.tensor([0, 2, 2, 5]), mode=m) for m in ("sum", "mean", "max")),
    bag(IDS, real(5, 4), torch.tensor([0, 3, 6]), include_last_offset=True, padding_idx=2),
]
