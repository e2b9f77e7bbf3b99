"""Attention with its projections."""

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.nn._leaf import size
from shardwright.nn._linear import Linear
from shardwright.nn._module import Module
from shardwright.nn._parameter import Init


class Attention(Module):
    """Multi-head attention on x[batch, seq, dim], through the Linears `q`, `k`, `v` and `out`.

    `kv_heads` divides `heads`. With `rope_theta`, queries and keys get rotary positions. The
    attention itself is the primitive "mix"; with a mask or dropout, its memory is quadratic in the
    sequence.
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
        init: "Init | None" = None,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        if size(dim, "dim") % size(heads, "heads") or heads % size(kv_heads, "kv_heads"):
            raise ValueError(
                f"kv_heads ({kv_heads}) must divide heads ({heads}), and heads dim ({dim})"
            )
        self.head_size = dim // heads
        self.causal, self.dropout, self.rope_theta = causal, dropout, rope_theta
        self.q = Linear(dim, dim, bias, init=init)
        self.k = Linear(dim, kv_heads * self.head_size, bias, init=init)
        self.v = Linear(dim, kv_heads * self.head_size, bias, init=init)
        self.out = Linear(dim, dim, bias, init=init)

    @located
    def forward(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Keys and values come from `context`, by default x. `mask` is as `ops.attention` takes."""
        context = x if context is None else context
        if x.ndim != 3 or context.ndim != 3:
            raise ValueError(
                f"Attention takes [batch, seq, dim], not {x.shape} and {context.shape}"
            )
        q, k, v = (
            flat.reshape(*flat.shape[:2], -1, self.head_size)
            for flat in (self.q(x), self.k(context), self.v(context))
        )
        q, k = self._turned(q), self._turned(k)
        if mask is None and not self.dropout:
            mixed = ops.Attention(self.causal)(q, k, v)
        else:
            mixed = ops.MaskedAttention(self.causal, dropout_p=self.dropout)(q, k, v, mask)
        mixed.primitive.set_prim_instance_name("mix")
        result: Tensor = self.out(mixed.reshape(x.shape))
        return result

    def _turned(self, x: Tensor) -> Tensor:
        if self.rope_theta is None:
            return x
        # float32 cannot tell neighbouring angles apart at long positions.
        half = self.head_size // 2
        rates = self.rope_theta ** (x.graph.arange(half, "float64") / -half)
        angles = x.graph.arange(x.shape[1], "float64").unsqueeze(1) * rates
        return ops.rotary(x, angles.cos().float(), angles.sin().float())
