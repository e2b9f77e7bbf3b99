"""Each op's value and gradients. The same names in ops_test.cc apply Shardwright's ops."""

from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from pattern import pattern
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Cases = dict[str, tuple[Function, list[Tensor]]]

DRAWS = count()


def data(*shape: int) -> Tensor:
    return 2 * pattern(f"input {next(DRAWS)}", *shape)


def real(*shape: int, scale: float = 1, shift: float = 0) -> Tensor:
    return (data(*shape) * scale + shift).requires_grad_()


def positive(*shape: int) -> Tensor:
    return real(*shape, shift=2.25)


def tied(*shape: int) -> Tensor:
    """Whole numbers from -2 to 2, so that there are ties and zeros."""
    return data(*shape).round().requires_grad_()


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = (torch.cat([table, table], -1)[:, None] for table in (cos, sin))
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=True
    )
    return y.transpose(1, 2)


def cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return functional.cross_entropy(
        logits.flatten(0, -2), targets.flatten().long(), ignore_index=ignore_index
    )


def elementwise_cases() -> Cases:
    cases: Cases = {}
    for name in ("negative", "square", "exp", "sin", "cos", "erf", "tanh", "sigmoid"):
        cases[name] = getattr(torch, name), [real(2, 9)]
    for name in ("sqrt", "rsqrt", "log"):
        cases[name] = getattr(torch, name), [positive(2, 9)]
    for name in ("add", "subtract", "multiply", "divide"):
        cases[name] = getattr(torch, name), [real(3, 1, 4), positive(2, 1)]
    for name in ("maximum", "minimum"):
        cases[name] = getattr(torch, name), [tied(4, 6), tied(6)]
    for name in ("not_equal", "less", "less_equal", "greater", "greater_equal"):
        cases[name] = getattr(torch, name), [data(4, 6).round(), data(6).round()]
    tanh_gelu = partial(functional.gelu, approximate="tanh")
    return cases | {
        "equal": (torch.eq, [data(4, 6).round(), data(6).round()]),
        "identity": (torch.clone, [real(2, 3)]),
        "abs": (torch.abs, [tied(2, 9)]),
        "relu": (torch.relu, [tied(2, 9)]),
        "silu": (functional.silu, [real(2, 9)]),
        "gelu": (functional.gelu, [real(2, 9)]),
        "gelu_tanh": (tanh_gelu, [real(2, 9)]),
        "saturated": (
            lambda x: (x.sigmoid(), x.tanh(), functional.silu(x), tanh_gelu(x)),
            [real(18, scale=512)],
        ),
        "pow": (torch.pow, [positive(3, 4), real(4)]),
        "pow_whole": (lambda x: (x**3, x**0), [tied(12)]),
        "numbers": (lambda x: -(2 - x) / 3 + 0.1 * x + 1 / (x + 5), [real(2, 3)]),
        "scalar_tensor": (torch.mul, [real(2, 3), real()]),
        "where": (torch.where, [data(3, 4) > 0, real(4), real(2, 3, 1)]),
        "cast": (lambda x, n: (x.int(), x.bool(), x * n), [real(9), (data(9) * 4).int()]),
        "dropout_none": (partial(functional.dropout, p=0.0), [real(6)]),
        "dropout_all": (partial(functional.dropout, p=1.0), [real(6)]),
    }


def reductions(function: Callable[..., Tensor]) -> Function:
    return lambda x: (function(x), function(x, 0), function(x, -1, True), function(x, (0, 2)))


def shape_cases() -> Cases:
    ids = torch.tensor([[4, 0, 4], [2, 4, 1]])
    return {
        "sum": (reductions(torch.sum), [real(3, 4, 5)]),
        "mean": (reductions(torch.mean), [real(3, 4, 5)]),
        "max": (reductions(torch.amax), [tied(3, 4, 5)]),
        "min": (reductions(torch.amin), [tied(3, 4, 5)]),
        "reshape": (lambda x: x.reshape(4, -1), [real(2, 3, 4)]),
        "transpose": (lambda x: (x.permute(1, 2, 0), x.permute(2, 1, 0)), [real(2, 3, 4)]),
        "transpose_reshape": (lambda x: x.permute(1, 0, 2).reshape(6, 4), [real(2, 3, 4)]),
        "broadcast_to": (lambda x: x.broadcast_to(2, 3, 4), [real(3, 1)]),
        "narrow": (lambda x: x.narrow(1, 2, 3), [real(2, 6, 2)]),
        "split": (lambda x: x.chunk(3, -1), [real(2, 6)]),
        "concat": (lambda *x: torch.cat(x, 1), [real(2, 1, 3), real(2, 4, 3), real(2, 2, 3)]),
        "embedding": (functional.embedding, [ids.int(), real(6, 4)]),
        "gather": (lambda table, at: table[:, at], [real(2, 5, 3), ids]),
    }


def product_cases() -> Cases:
    return {
        "matmul": (torch.matmul, [real(5, 7), real(7, 3)]),
        "matmul_ta": (lambda a, b: a.mT @ b, [real(7, 5), real(7, 3)]),
        "matmul_tb": (lambda a, b: a @ b.mT, [real(2, 5, 7), real(3, 7)]),
        "matmul_ta_tb": (lambda a, b: a.mT @ b.mT, [real(2, 4, 5), real(2, 3, 4)]),
        "matmul_broadcast": (torch.matmul, [real(2, 1, 3, 4), real(3, 4, 2)]),
        "matmul_vectors": (lambda a, v: (a @ v, v @ a, v @ v), [real(4, 4), real(4)]),
        "matmul_bias": (lambda x, w, b: x @ w + b, [real(2, 3, 4), real(4, 5), real(5)]),
    }


def layer_cases() -> Cases:
    def heads(seq: int, count: int, keys: int, kv_count: int, batch: int = 2) -> list[Tensor]:
        return [real(batch, seq, count, 4), *(real(batch, keys, kv_count, 4) for _ in "kv")]

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    causal = partial(attention, causal=True)
    targets = torch.tensor([[3, -100, 10], [0, 3, -100]], dtype=torch.int32)
    return {
        "softmax": (lambda x: (x.softmax(-1), x.softmax(0)), [real(3, 2, 5)]),
        "softmax_large": (lambda x: x.softmax(-1), [real(3, 5, shift=255)]),
        "layer_norm": (layer_norm, [real(2, 3, 19, shift=3), real(19), real(19)]),
        "layer_norm_eps": (partial(layer_norm, eps=0.5), [real(5), real(5), real(5)]),
        "rms_norm": (rms_norm, [real(2, 3, 19), real(19)]),
        "rms_norm_eps": (partial(rms_norm, eps=0.5), [real(5), real(5)]),
        "mse_loss": (functional.mse_loss, [real(3, 4), real(3, 4)]),
        "cross_entropy": (cross_entropy, [real(2, 3, 11), targets]),
        "cross_entropy_large": (cross_entropy, [real(2, 3, 11, scale=512), targets]),
        "cross_entropy_ignore": (
            partial(cross_entropy, ignore_index=1),
            [real(5, 4), torch.tensor([1, 0, 3, 1, 2])],
        ),
        "rotary": (rotary, [real(2, 3, 2, 6), data(3, 3), data(3, 3)]),
        "attention": (attention, heads(3, 2, 5, 2)),
        "attention_causal": (causal, heads(5, 2, 5, 2)),
        "attention_grouped": (causal, heads(3, 6, 3, 2)),
        "attention_scale": (partial(attention, scale=1.5), heads(3, 3, 4, 1)),
        "attention_long": (causal, heads(131, 2, 131, 1, batch=1)),
    }


def op_results() -> dict[str, Tensor]:
    """Inputs "x<i>", outputs "y<i>", and gradients "dx<i>" of the outputs' weighted sum."""
    results = {}
    cases = elementwise_cases() | shape_cases() | product_cases() | layer_cases()
    for name, (function, inputs) in cases.items():
        result = function(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        loss = torch.zeros((), dtype=torch.float64, requires_grad=True)
        for i, y in enumerate(outputs):
            results[f"{name}/y{i}"] = y
            loss = loss + (y * pattern(f"{name}/dy{i}", *y.shape)).sum()
        loss.backward()
        for i, x in enumerate(inputs):
            stored = x.float() if x.is_floating_point() else x
            assert (stored == x).all(), f"float32 does not hold an input of {name}"
            results[f"{name}/x{i}"] = stored
            if x.grad is not None:
                results[f"{name}/dx{i}"] = x.grad
    return results
