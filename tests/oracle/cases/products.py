"""Matrix products, einsum and attention."""

import torch
from cases.case import Case, Class, case, data, real, whole
from torch.nn import functional

sdpa = functional.scaled_dot_product_attention


def einsum(equation: str, *shapes: tuple[int, ...]) -> Case:
    operands = [real(*shape) for shape in shapes]
    return case(lambda *xs: torch.einsum(equation, *xs), "einsum", equation, *operands)


def attention(q, k, v, mask=None, **options):
    swapped = [x.transpose(1, 2) for x in (q, k, v)]
    return sdpa(*swapped, mask, enable_gqa=True, **options).transpose(1, 2)


def packed_attention(q, k, v, starts):
    at = torch.arange(q.shape[1])
    seen = (at <= at[:, None]) & (at >= starts[..., None].minimum(at[:, None]))
    return attention(q, k, v, seen[:, None])


def rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def qkv(seq: int, keys: int, heads: int, kv_heads: int) -> list[torch.Tensor]:
    return [real(2, seq, heads, 4), real(2, keys, kv_heads, 4), real(2, keys, kv_heads, 4)]


# The first query sees no key.
MASK = (data(3, 5) > -1) & torch.tensor([[False], [True], [True]])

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
    case(rotary, "rotary", real(2, 3, 2, 4), data(3, 2), data(3, 2)),
    case(attention, "attention", *qkv(3, 5, 2, 2)),
    case(
        lambda *x: attention(*x, is_causal=True, scale=0.5),
        Class("Attention", True, 0.5),
        *qkv(5, 5, 4, 2),
    ),
    case(attention, "attention", *qkv(3, 5, 4, 2), mask=MASK),
    case(attention, "attention", *qkv(3, 5, 2, 1), real(2, 2, 1, 5)),
    case(
        lambda *x: attention(*x, is_causal=True), Class("MaskedAttention", True), *qkv(3, 5, 2, 2)
    ),
    case(sdpa, "scaled_dot_product_attention", real(2, 3, 4), real(2, 5, 4), real(2, 5, 2), MASK),
    case(
        lambda *x: sdpa(*x, is_causal=True),
        "scaled_dot_product_attention",
        *qkv(2, 2, 3, 3),
        is_causal=True,
    ),
    case(packed_attention, "packed_attention", *qkv(7, 7, 4, 2), whole(2, 7, low=-2, high=9)),
    case(
        packed_attention,
        Class("PackedAttention"),
        *qkv(70, 70, 1, 1),
        torch.stack([torch.arange(70) // 37 * 37, torch.arange(70) - 4]).int(),
    ),
]
