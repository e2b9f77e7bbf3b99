"""Convolutions and pools, of x[batch, channels, ...]."""

import math
from collections.abc import Sequence
from typing import ClassVar

from shardwright import _checks
from shardwright._graph import Tensor
from shardwright._location import located
from shardwright.init import uniform
from shardwright.nn._leaf import Leaf, size
from shardwright.nn._parameter import Init, Parameter

Sizes = int | Sequence[int]


class _Convolution(Leaf):
    """Its strategy has a tuple for x, for the weight and for the bias, if it has one."""

    _dims: ClassVar[int]

    def _window(self, kernel_size: Sizes) -> tuple[int, ...]:
        sizes = [size(one, "kernel_size") for one in _checks.shape(kernel_size)]
        if len(sizes) not in (1, self._dims):
            raise ValueError(f"kernel_size must have 1 or {self._dims} numbers, not {len(sizes)}")
        return tuple(sizes * (self._dims // len(sizes)))

    def _add_weights(
        self, channels: tuple[int, int], window: tuple[int, ...], bias: int, init: "Init | None"
    ) -> None:
        groups = size(self._settings["groups"], "groups")
        if channels[0] % groups or channels[1] % groups:
            raise ValueError(f"{groups} groups do not divide both of the channels {channels}")
        shape = (channels[0], channels[1] // groups, *window)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        default = uniform(-bound, bound)
        self.weight = Parameter(shape, default if init is None else init)
        self.bias = Parameter(bias, default if init is None else 0.0) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, self.weight, self.bias)


class _Conv(_Convolution):
    @located
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: "Init | None" = None,
    ) -> None:
        window = self._window(kernel_size)
        if isinstance(padding, str):
            padding = self._widths(padding, window, _checks.shape(stride), _checks.shape(dilation))
        super().__init__("Conv", stride=stride, padding=padding, dilation=dilation, groups=groups)
        channels = size(out_channels, "out_channels"), size(in_channels, "in_channels")
        self._add_weights(channels, window, out_channels if bias else 0, init)

    @staticmethod
    def _widths(
        name: str, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
    ) -> Sizes:
        if name == "valid":
            return 0
        if name != "same" or set(stride) != {1}:
            raise ValueError("padding must be numbers, 'valid', or 'same' with a stride of 1")
        more = [(taps - 1) * dilation[d % len(dilation)] for d, taps in enumerate(window)]
        return [width // 2 for width in more] + [(width + 1) // 2 for width in more]


class _ConvTranspose(_Convolution):
    @located
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        init: "Init | None" = None,
    ) -> None:
        super().__init__(
            "ConvTranspose",
            stride=stride,
            padding=padding,
            output_padding=output_padding,
            groups=groups,
            dilation=dilation,
        )
        channels = size(in_channels, "in_channels"), size(out_channels, "out_channels")
        self._add_weights(channels, self._window(kernel_size), out_channels if bias else 0, init)


class Conv1d(_Conv):
    """The weight is [out_channels, in_channels / groups, length]."""

    _dims = 1


class Conv2d(_Conv):
    """The weight is [out_channels, in_channels / groups, height, width]."""

    _dims = 2


class Conv3d(_Conv):
    """The weight is [out_channels, in_channels / groups, depth, height, width]."""

    _dims = 3


class ConvTranspose1d(_ConvTranspose):
    """The weight is [in_channels, out_channels / groups, length]."""

    _dims = 1


class ConvTranspose2d(_ConvTranspose):
    """The weight is [in_channels, out_channels / groups, height, width]."""

    _dims = 2


class ConvTranspose3d(_ConvTranspose):
    """The weight is [in_channels, out_channels / groups, depth, height, width]."""

    _dims = 3


class MaxPool(Leaf):
    """The largest element of each window, over all dimensions but the first two."""

    @located
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            "MaxPool",
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
        )


class AvgPool(Leaf):
    """The mean of each window, over all dimensions but the first two."""

    @located
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            "AvgPool",
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )


class AdaptiveAvgPool(Leaf):
    """AvgPool, with the windows that give that size."""

    @located
    def __init__(self, output_size: Sizes) -> None:
        super().__init__("AdaptiveAvgPool", output_size=output_size)
