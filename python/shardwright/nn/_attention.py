"""Attention with its projections."""

from typing import Any

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.nn._leaf import size
from shardwright.nn._linear import Linear
from shardwright.nn._module import Module
from shardwright.nn._parameter import Init, Parameter


class Attention(Module):
    """Multi-head attention on x[batch, seq, dim], through the Linears `q`, `k`, `v` and `out`.

    `kv_heads` divides `heads`. With `rope_theta`, queries and keys get rotary positions. With
    `sinks`, each head learns the score of a key whose value is zero, in the parameter `sinks`.
    `window` and `softcap` are as `ops.attention` takes them. The attention itself is the primitive
    "mix".
    """

    @located
    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        causal: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        rope_theta: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        init: "Init | None" = None,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        if size(dim, "dim") % size(heads, "heads") or heads % size(kv_heads, "kv_heads"):
            raise ValueError(
                f"kv_heads ({kv_heads}) must divide heads ({heads}), and heads dim ({dim})"
            )
        self.head_size = dim // heads
        self.causal, self.dropout, self.rope_theta = causal, dropout, rope_theta
        self.window, self.softcap = window, softcap
        self.q = Linear(dim, dim, bias, init=init)
        self.k = Linear(dim, kv_heads * self.head_size, bias, init=init)
        self.v = Linear(dim, kv_heads * self.head_size, bias, init=init)
        self.out = Linear(dim, dim, bias, init=init)
        self.sinks = Parameter((heads,), init=0.0) if sinks else None

    @located
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
        documents: Tensor | None = None,
        key_documents: Tensor | None = None,
        bias: Tensor | None = None,
        query_offset: int = 0,
    ) -> Tensor:
        """Keys and values come from `context`, by default x. The rest are as `ops.attention` takes
        them. Rotary positions too count from `query_offset` for the queries.
        """
        context = x if context is None else context
        if x.ndim != 3 or context.ndim != 3:
            raise ValueError(
                f"Attention takes [batch, seq, dim], not {x.shape} and {context.shape}"
            )
        q, k, v = (
            flat.reshape(*flat.shape[:2], -1, self.head_size)
            for flat in (self.q(x), self.k(context), self.v(context))
        )
        q, k = self._turned(q, query_offset), self._turned(k, 0)
        described = {
            "mask": mask,
            "bias": bias,
            "key_mask": key_mask,
            "documents": documents,
            "key_documents": key_documents,
            "sinks": self.sinks,
            "window": self.window,
            "softcap": self.softcap,
            "query_offset": query_offset or None,
            "dropout_p": self.dropout or None,
        }
        given: dict[str, Any] = {name: it for name, it in described.items() if it is not None}
        mixed = (ops.MaskedAttention if given else ops.Attention)(self.causal)(q, k, v, **given)
        mixed.primitive.set_prim_instance_name("mix")
        result: Tensor = self.out(mixed.reshape(x.shape))
        return result

    def _turned(self, x: Tensor, offset: int) -> Tensor:
        if self.rope_theta is None:
            return x
        # float32 cannot tell neighbouring angles apart at long positions.
        half = self.head_size // 2
        rates = self.rope_theta ** (x.graph.arange(half, "float64") / -half)
        positions = x.graph.arange(x.shape[1], "float64")
        angles = (positions + offset if offset else positions).unsqueeze(1) * rates
        return ops.rotary(x, angles.cos().float(), angles.sin().float())
