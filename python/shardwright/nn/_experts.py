"""A top-k mixture of experts."""

import math

from shardwright import _checks, ops
from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.init import uniform
from shardwright.nn._leaf import Leaf, size
from shardwright.nn._linear import Linear
from shardwright.nn._module import Module
from shardwright.nn._parameter import Init, Parameter


class _ExpertMatrices(Leaf):
    """x[groups, experts, capacity, inputs] times weight[experts, inputs, outputs]."""

    def __init__(self, experts: int, inputs: int, outputs: int, init: "Init | None") -> None:
        super().__init__("MatMul")
        bound = 1 / math.sqrt(inputs)
        self.weight = Parameter(
            (experts, inputs, outputs), uniform(-bound, bound) if init is None else init
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, self.weight)


class MixtureOfExperts(Module):
    """Sends each token of x[groups, tokens, dim] to `k` of its SwiGLU experts.

    An expert takes at most `capacity_factor` times an even share of a group's tokens, the earliest
    first. It returns the result, and each group's balancing loss, to be added to the model's.
    """

    @located
    def __init__(
        self,
        dim: int,
        hidden: int,
        experts: int,
        k: int = 2,
        *,
        capacity_factor: float = 1.25,
        init: "Init | None" = None,
    ) -> None:
        self.experts, self.k = size(experts, "experts"), size(k, "k")
        self.capacity_factor = _checks.real(capacity_factor, "capacity_factor")
        if k > experts or not 0 < self.capacity_factor < math.inf:
            raise ValueError(
                f"k ({k}) must be at most experts ({experts}), and capacity_factor "
                f"({capacity_factor}) above 0"
            )
        self.router = Linear(dim, experts, bias=False, init=init)
        self.up = _ExpertMatrices(experts, dim, size(hidden, "hidden"), init)
        self.gate = _ExpertMatrices(experts, dim, hidden, init)
        self.down = _ExpertMatrices(experts, hidden, dim, init)

    @located
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.ndim != 3:
            raise ValueError(f"MixtureOfExperts takes [groups, tokens, dim], not {x.shape}")
        share = self.capacity_factor * x.shape[1] * self.k / self.experts
        capacity = max(1, min(math.ceil(share), x.shape[1]))
        slots, weights, balance = ops.route_tokens(self.router(x), self.k, capacity, self.k > 1)
        rows = ops.dispatch_tokens(x, slots, self.experts, capacity)
        rows.primitive.set_prim_instance_name("dispatch")
        y = ops.combine_tokens(self.down(ops.silu(self.gate(rows)) * self.up(rows)), slots, weights)
        y.primitive.set_prim_instance_name("combine")
        return y, balance
