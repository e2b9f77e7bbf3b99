"""Norms. Weights start at 1, and biases at 0."""

from shardwright import _checks
from shardwright._checks import ShapeLike
from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.nn._leaf import Leaf, size
from shardwright.nn._parameter import Buffer, Parameter


class _Norm(Leaf):
    def _add_affine(self, shape: ShapeLike, weight: bool, bias: bool) -> None:
        self.weight = Parameter(shape, 1.0) if weight else None
        self.bias = Parameter(shape, 0.0) if weight and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, self.weight, self.bias)


class LayerNorm(_Norm):
    """Normalises over the last dimensions, which have `normalized_shape`."""

    @located
    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__("LayerNorm", eps=eps, normalized_shape=_checks.shape(normalized_shape))
        self._add_affine(normalized_shape, elementwise_affine, bias)


class RMSNorm(_Norm):
    """Normalises over the last dimensions, which have `normalized_shape`."""

    @located
    def __init__(
        self, normalized_shape: ShapeLike, eps: float = 1e-5, elementwise_affine: bool = True
    ) -> None:
        super().__init__("RmsNorm", eps=eps, normalized_shape=_checks.shape(normalized_shape))
        self._add_affine(normalized_shape, elementwise_affine, bias=False)


class GroupNorm(_Norm):
    """Normalises over each group of channels of x[batch, channels, ...]."""

    @located
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__("GroupNorm", num_groups=num_groups, eps=eps)
        self._add_affine(size(num_channels, "num_channels"), affine, bias=True)


class BatchNorm(_Norm):
    """Normalises x[batch, channels, ...] over the global batch, as SyncBatchNorm does.

    Evaluation uses the running statistics.
    """

    @located
    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        super().__init__("BatchNorm", eps=eps, momentum=momentum)
        self._add_affine(size(num_features, "num_features"), affine, bias=True)
        self.running_mean = Buffer(num_features, 0.0)
        self.running_var = Buffer(num_features, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, self.running_mean, self.running_var, self.weight, self.bias)
