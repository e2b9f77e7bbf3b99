"""Factorisations and solves."""

import torch
from cases.case import Class, case, data, real


def dominant(*shape):
    return (data(*shape) + 8 * torch.eye(shape[-1])).requires_grad_()


def definite(*shape):
    x = data(*shape)
    return (((x + x.mT) * 16).round() / 32 + 8 * torch.eye(shape[-1])).requires_grad_()


def getrf(a):
    lu, pivots = torch.linalg.lu_factor(a)
    return lu, pivots - 1


SWAPS = torch.tensor([2, 1, 2], dtype=torch.int32)
IDENTITY = torch.eye(3, dtype=torch.float64)

CASES = [
    case(torch.linalg.cholesky, "cholesky", definite(4, 4)),
    case(torch.linalg.cholesky, "cholesky", definite(2, 3, 3)),
    case(torch.linalg.inv, "inv", dominant(2, 4, 4)),
    case(torch.linalg.inv, "inv", dominant(1, 1)),
    case(torch.linalg.solve, "solve", dominant(4, 4), real(4)),
    case(torch.linalg.solve, "solve", dominant(2, 4, 4), real(4)),
    case(torch.linalg.solve, "solve", dominant(2, 1, 4, 4), real(3, 4, 5)),
    case(
        lambda a, b: torch.tensordot(a, b, ([0, 2], [2, 1])),
        Class("TensorDot", [0, -1], [2, 1]),
        real(2, 3, 4),
        real(5, 4, 2),
    ),
    case(lambda a: torch.linalg.cholesky(a) + a.triu(1), "potrf", definite(3, 3).detach()),
    case(getrf, "getrf", dominant(2, 3, 3).detach().flip(1)),
    case(
        lambda lu, p, b: torch.linalg.lu_solve(lu, p + 1, b),
        "getrs",
        dominant(3, 3).detach(),
        SWAPS,
        data(3, 2),
    ),
    case(
        lambda lu, p: torch.linalg.lu_solve(lu, p + 1, IDENTITY),
        "getri",
        dominant(3, 3).detach(),
        SWAPS,
    ),
]
