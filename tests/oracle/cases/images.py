"""Convolution, pooling and resizing."""

from cases.case import Case, Class, case, real, tied
from torch.nn import functional


def same(name: str, *args, **options) -> Case:
    return case(lambda *xs: getattr(functional, name)(*xs, **options), name, *args, **options)


CASES = [
    same("conv1d", real(2, 3, 7), real(4, 3, 3), real(4), stride=2, padding=2),
    same("conv2d", real(3, 2, 5, 6), real(4, 2, 3, 2), stride=(2, 1), dilation=(1, 2), padding=1),
    same("conv2d", real(2, 4, 4, 4), real(6, 2, 3, 3), real(6), padding=1, groups=2),
    same("conv2d", real(2, 3, 4, 5), real(3, 1, 2, 3), padding="same", groups=3),
    same("conv3d", real(2, 2, 3, 4, 3), real(2, 2, 2, 3, 1), stride=2, padding=(1, 0, 1)),
    case(
        lambda x, w: functional.conv2d(functional.pad(x, (0, 2, 1, 0)), w, stride=2),
        Class("Conv", stride=2, padding=(1, 0, 0, 2)),
        real(2, 2, 4, 4),
        real(3, 2, 3, 3),
    ),
    same("conv_transpose1d", real(2, 2, 4), real(2, 3, 2), output_padding=2, dilation=3),
    same(
        "conv_transpose2d",
        real(2, 4, 3, 3),
        real(4, 3, 3, 2),
        real(6),
        stride=2,
        padding=1,
        output_padding=(1, 0),
        groups=2,
    ),
    same("max_pool2d", tied(2, 3, 6, 7), kernel_size=3, stride=2, padding=1),
    same("max_pool2d", tied(3, 6, 7), kernel_size=2, ceil_mode=True, return_indices=True),
    same("max_pool1d", tied(2, 2, 13), kernel_size=5, stride=1, dilation=2, padding=2),
    same("avg_pool2d", real(2, 3, 6, 7), kernel_size=3, stride=2, padding=1, ceil_mode=True),
    same("avg_pool1d", real(2, 2, 9), kernel_size=5, stride=2, padding=2, count_include_pad=False),
    same("avg_pool3d", real(2, 1, 2, 4, 5), kernel_size=2, divisor_override=3),
    same("adaptive_avg_pool2d", real(2, 3, 4, 5), output_size=1),
    same("adaptive_avg_pool2d", real(2, 2, 6, 5), output_size=3),
    same("adaptive_max_pool2d", tied(2, 2, 6, 5), output_size=3),
    same("interpolate", real(2, 2, 3, 4), scale_factor=2),
    same("interpolate", real(2, 2, 7), size=5, mode="nearest-exact"),
    same("interpolate", real(2, 2, 3, 4), scale_factor=1.5, mode="bilinear"),
    same("interpolate", real(2, 1, 3, 5), size=(5, 3), mode="bicubic", align_corners=True),
    same("interpolate", real(2, 1, 7, 4), size=(3, 6), mode="bilinear", antialias=True),
    same("interpolate", real(2, 1, 7, 4), size=(3, 6), mode="bicubic", antialias=True),
    same("interpolate", real(2, 2, 7), size=3, mode="area"),
    case(lambda x: (x[:, :-1] + x[:, 1:]) / 2, "resample", real(2, 4), 1, 3, origin=0.5),
]
