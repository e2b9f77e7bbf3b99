"""Matrix products and einsum."""

import torch
from cases.case import Case, Class, case, real, whole
from torch.nn import functional


def einsum(equation: str, *shapes: tuple[int, ...]) -> Case:
    operands = [real(*shape) for shape in shapes]
    return case(lambda *xs: torch.einsum(equation, *xs), "einsum", equation, *operands)


CASES = [
    *(
        case(torch.matmul, "matmul", real(*a), real(*b))
        for a, b in [
            ((5, 7), (7, 3)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((4,), (2, 4, 3)),
            ((3, 4), (4,)),
            ((5,), (5,)),
        ]
    ),
    case(lambda a, b: a.T @ b.T, Class("MatMul", True, transpose_b=True), real(7, 5), real(3, 7)),
    case(torch.matmul, ".__matmul__", whole(3, 4), whole(4, 2)),
    case(lambda a, b: a.double() @ b, "matmul", whole(3, 4), real(4, 2)),
    case(torch.bmm, "bmm", real(2, 3, 4), real(2, 4, 5)),
    case(functional.linear, "linear", real(2, 3, 4), real(5, 4), real(5)),
    case(functional.linear, Class("Dense"), real(3, 4), real(5, 4)),
    einsum("bij,bjk->kbi", (2, 3, 4), (2, 4, 5)),
    einsum("...j, kj", (2, 3, 4), (5, 4)),
    einsum("...ij,...jk->...ik", (2, 1, 3, 4), (3, 4, 2)),
    einsum("ab,bc,cd->da", (2, 3), (3, 4), (4, 2)),
    einsum("i,j->ij", (3,), (4,)),
    einsum("ij,ij->", (3, 4), (3, 4)),
    einsum("ij,kl->ik", (3, 4), (2, 5)),
    einsum("iij->ji", (3, 3, 2)),
    einsum("ii", (4, 4)),
]
