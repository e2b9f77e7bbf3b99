"""Reductions, searches and running sums."""

import math

import torch
from cases.case import Class, case, data, real, tied, whole

WITH_NAN = torch.tensor([[1, math.nan, 3, math.nan], [2, 5, 5, 0]], dtype=torch.float64)

CASES = [
    case(lambda x: x.sum(), "sum", whole(3, 4, dtype=torch.int8) * 15),
    case(lambda x: x.sum(1), ".sum", data(3, 4) > 0, 1),
    case(lambda x: x.sum(1, True), Class("ReduceSum", keep_dims=True), real(3, 4), 1),
    case(lambda x: x.float().mean(0), "mean", whole(3, 4), 0),
    case(lambda x: x.amax(0), "max", whole(3, 4, dtype=torch.int16), 0),
    case(lambda x: x.amax(1), "max", WITH_NAN, 1),
    case(lambda x: x.prod(1), "prod", tied(3, 7), 1),
    case(lambda x: x.prod(), "prod", real(2, 3)),
    case(lambda x: x.prod(0, True), "prod", whole(5, 3, dtype=torch.int8), 0, True),
    case(lambda x: x.any(1), "any", whole(6, 2, low=0, high=2), 1),
    case(lambda x: x.all(1), "all", data(6, 2) > -1, 1),
    case(lambda x: x.var(0, correction=0), "var", real(5, 3), 0, ddof=0),
    case(lambda x: x.logsumexp(1), "logsumexp", real(3, 5, scale=64), 1),
    case(lambda x: x.norm(), ".norm", real(3, 4)),
    case(lambda x: x.norm(2, 1), "norm", (data(3, 4) * 0).requires_grad_(), 2, 1),
    *(case(lambda x, p=p: x.norm(p, 1), "norm", real(3, 4), p, 1) for p in (1, 3, math.inf)),
    case(lambda x: x.argmax(), "argmax", tied(3, 2, 4).detach()),
    case(lambda x: x.argmax(-1), Class("Argmax"), tied(5, 7).detach()),
    case(lambda x: x.argmax(1), "argmax", WITH_NAN, 1),
    case(lambda x: x.argmin(0, True), ".argmin", whole(7, 5, low=0, high=3), dim=0, keepdim=True),
    case(lambda x: x.cumsum(1), "cumsum", real(3, 11), 1),
    case(lambda x: x.cumsum(0), ".cumsum", data(9) > 0, 0),
    case(lambda x: x.flip(0).cumsum(0).flip(0) - x, Class("CumSum", 0, True, True), real(6, 2)),
]
for name, oracle in {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "var": torch.var,
    "std": torch.std,
}.items():
    x = tied(3, 4, 5)
    CASES.append(case(oracle, name, x))
    CASES.append(
        case(lambda x, f=oracle: f(x, (0, -1), keepdim=True), name, x, (0, -1), keepdims=True)
    )
