"""Layers that are a matrix."""

import math

from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.init import normal, uniform
from shardwright.nn._leaf import Leaf, size
from shardwright.nn._parameter import Init, Parameter


class Linear(Leaf):
    """`x @ weight.T + bias`, where the weight is [out_features, in_features].

    Its strategy is that of the matmul: a tuple for x, and one for the weight. By default the
    weight and the bias start uniform within 1 / sqrt(in_features); with `init`, the bias is 0.
    """

    @located
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, init: "Init | None" = None
    ) -> None:
        super().__init__("MatMul", transpose_b=True)
        shape = (size(out_features, "out_features"), size(in_features, "in_features"))
        bound = 1 / math.sqrt(in_features)
        default = uniform(-bound, bound)
        self.weight = Parameter(shape, default if init is None else init)
        self.bias = Parameter(out_features, default if init is None else 0.0) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = self._apply(x, self.weight)
        bias: object = self.bias
        return self._result(y + bias, "add") if isinstance(bias, Tensor) else y


class Embedding(Leaf):
    """The rows of `weight` that the ids name. Its strategy has a tuple for each, in that order."""

    @located
    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, init: "Init | None" = None
    ) -> None:
        super().__init__("Gather")
        shape = (size(num_embeddings, "num_embeddings"), size(embedding_dim, "embedding_dim"))
        self.weight = Parameter(shape, normal() if init is None else init)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(self.weight, x)


class EmbeddingBag(Leaf):
    """The 'mean', 'sum' or 'max' of the rows of `weight` that each row of ids[..., bag] names."""

    @located
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        init: "Init | None" = None,
    ) -> None:
        super().__init__("EmbeddingBag", mode=mode, padding_idx=padding_idx)
        shape = (size(num_embeddings, "num_embeddings"), size(embedding_dim, "embedding_dim"))
        self.weight = Parameter(shape, normal() if init is None else init)

    def forward(self, x: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        return self._apply(self.weight, x, per_sample_weights)
