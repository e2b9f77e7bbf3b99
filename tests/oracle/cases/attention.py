"""Each form of attention, and rotary positions."""

import torch
from cases.case import Case, Class, case, data, real, whole
from torch.nn import functional

sdpa = functional.scaled_dot_product_attention


def attention(q, k, v, mask=None, **options):
    swapped = [x.transpose(1, 2) for x in (q, k, v)]
    return sdpa(*swapped, mask, enable_gqa=True, **options).transpose(1, 2)


def packed_attention(q, k, v, starts):
    at = torch.arange(q.shape[1])
    seen = (at <= at[:, None]) & (at >= starts[..., None].minimum(at[:, None]))
    return attention(q, k, v, seen[:, None])


def dense_bias(queries: int, keys: int, given: dict) -> torch.Tensor:
    """What the keywords of `ops.attention` add to the scores."""
    key = torch.arange(keys)
    ahead = key + given.get("key_offset", 0) - torch.arange(queries)[:, None]
    ahead = ahead - given.get("query_offset", 0)
    seen = ahead.abs() < given.get("window", 10**9)
    seen = seen & (-ahead <= given.get("window_left", 10**9))
    seen = seen & (ahead <= (0 if given.get("causal") else given.get("window_right", 10**9)))
    if "starts" in given:
        seen = seen & (key >= given["starts"][..., None, :, None])
    if "documents" in given:
        of_keys = given.get("key_documents", given["documents"])
        seen = seen & (given["documents"][..., None, :, None] == of_keys[..., None, None, :])
    if "key_mask" in given:
        seen = seen & given["key_mask"].bool()[..., None, None, :]
    bias = given.get("bias", torch.zeros((), dtype=torch.float64))
    if "mask" in given and given["mask"].dtype == torch.bool:
        seen = seen & given["mask"]
    elif "mask" in given:
        bias = bias + given["mask"]
    return torch.where(seen, bias, -torch.inf)


def described(q, k, v, given: dict):
    """PyTorch's attention has no soft cap or sinks, so those follow Gemma 2 and gpt-oss."""
    bias = dense_bias(q.shape[1], k.shape[1], given)
    if "softcap" not in given and "sinks" not in given:
        return attention(q, k, v, bias)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bshd,bthd->bhst", q, k) / q.shape[3] ** 0.5
    if "softcap" in given:
        scores = given["softcap"] * torch.tanh(scores / given["softcap"])
    scores = scores + bias
    if "sinks" in given:
        sinks = given["sinks"][:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    return torch.einsum("bhst,bthd->bshd", scores.softmax(-1)[..., : k.shape[1]], v)


def form(heads: list[torch.Tensor], callee: str | Class = "attention", **given) -> Case:
    names = [name for name, value in given.items() if isinstance(value, torch.Tensor)]

    def oracle(q, k, v, *tensors):
        return described(q, k, v, given | dict(zip(names, tensors, strict=True)))

    return case(oracle, callee, *heads, **given)


def rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def qkv(seq: int, keys: int, heads: int, kv_heads: int, width: int = 4) -> list[torch.Tensor]:
    return [real(2, seq, heads, 4), real(2, keys, kv_heads, 4), real(2, keys, kv_heads, width)]


def torch_case(*shapes: tuple[int, ...], mask: torch.Tensor | None = None, **options) -> Case:
    operands = [real(*shape) for shape in shapes] + ([] if mask is None else [mask])
    return case(
        lambda *x: sdpa(*x, **options), "scaled_dot_product_attention", *operands, **options
    )


# The first query sees no key.
MASK = (data(3, 5) > -1) & torch.tensor([[False], [True], [True]])
# Under a causal mask, the queries in the padding on the left see no key.
PADDING = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0]])
DOCUMENTS = torch.tensor([[7, 7, -3, 7, 2], [0, 0, 0, 1, 1]])

CASES = [
    case(rotary, "rotary", real(2, 3, 2, 4), data(3, 2), data(3, 2)),
    case(attention, "attention", *qkv(3, 5, 2, 2)),
    case(
        lambda *x: attention(*x, is_causal=True, scale=0.5),
        Class("Attention", True, 0.5),
        *qkv(5, 5, 4, 2, width=3),
    ),
    case(attention, "attention", *qkv(3, 5, 4, 2), mask=MASK),
    case(attention, "attention", *qkv(3, 5, 2, 1), real(2, 2, 1, 5)),
    case(
        lambda *x: attention(*x, is_causal=True), Class("MaskedAttention", True), *qkv(3, 5, 2, 2)
    ),
    case(packed_attention, "packed_attention", *qkv(7, 7, 4, 2), whole(2, 7, low=-2, high=9)),
    case(
        packed_attention,
        Class("PackedAttention"),
        *qkv(70, 70, 1, 1),
        torch.stack([torch.arange(70) // 37 * 37, torch.arange(70) - 4]).int(),
    ),
    form(qkv(5, 5, 2, 1), causal=True, key_mask=PADDING),
    form(qkv(3, 5, 2, 2), mask=torch.tensor([[False] * 5, [True] * 5])[:, None, None]),
    form(qkv(5, 3, 1, 1), mask=PADDING.bool()[:, None, :, None]),
    form(qkv(5, 5, 2, 1), Class("MaskedAttention"), documents=DOCUMENTS),
    form(qkv(3, 5, 1, 1), documents=torch.tensor([7, 1, 9]).int(), key_documents=DOCUMENTS),
    form(qkv(5, 5, 1, 1), starts=whole(2, 5, low=-1, high=7)),
    form(qkv(6, 6, 2, 1), causal=True, window=3),
    form(qkv(6, 6, 1, 1), window=2),
    form(qkv(4, 7, 1, 1), window_left=1, window_right=2, query_offset=5, key_offset=1),
    form(qkv(5, 3, 1, 1), causal=True, key_offset=2),
    form(qkv(1, 5, 2, 1), causal=True, window=3, query_offset=4),
    form(qkv(1, 1, 1, 1), causal=True, key_mask=torch.tensor([[True], [False]])),
    form(qkv(3, 1, 2, 2), sinks=real(2)),
    form(qkv(3, 5, 4, 2), bias=real(4, 3, 5), mask=data(2, 1, 3, 1)),
    form(qkv(3, 5, 1, 1), bias=torch.where(MASK, data(3, 5), -torch.inf)),
    form(qkv(4, 4, 2, 1), causal=True, softcap=1.5),
    form(
        qkv(5, 5, 4, 2, width=2),
        causal=True,
        window=4,
        softcap=2.0,
        mask=data(2, 4, 5, 5) > -1.5,
        bias=real(2, 1, 5, 5),
        key_mask=PADDING,
        documents=DOCUMENTS,
        sinks=real(4),
    ),
    torch_case((2, 3, 4), (2, 5, 4), (2, 5, 2), mask=MASK),
    torch_case((2, 2, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4), is_causal=True),
    torch_case((3, 4), (5, 4), (5, 2), is_causal=True),
    torch_case((4, 3, 4), (2, 5, 4), (2, 5, 4), mask=real(4, 3, 5), enable_gqa=True),
    torch_case((2, 2, 2, 3, 4), (2, 1, 5, 4), (1, 2, 5, 3), mask=data(2, 1, 1, 1, 5) > -1),
    torch_case((1, 1, 3, 4), (1, 2, 5, 4), (2, 1, 5, 4)),
]
