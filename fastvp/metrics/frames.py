"""Scores of single frames. Each takes two (..., C, H, W) tensors and gives float64 of shape (...).

All are differentiable, so they can serve in a loss.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import avg_pool2d

WINDOW, AREA = 7, 49
#: What a frame with no error scores, in dB, where the formula gives infinity. No frame scores more.
PSNR_CAP = 100.0
#: Pixels worked on at once: each CPU thread wants them in its cache, and a GPU wants few launches.
CPU_TILE, GPU_TILE = 1 << 15, 1 << 22


def _check(predicted: Tensor, target: Tensor) -> None:
    if predicted.shape != target.shape or target.dim() < 3:
        raise ValueError(
            "predicted and target must have one shape, (..., C, H, W); "
            f"got {tuple(predicted.shape)} and {tuple(target.shape)}"
        )
    if not (predicted.is_floating_point() and target.is_floating_point()):
        raise ValueError(f"predicted and target must be floats; got {predicted.dtype} and {target.dtype}")


def _check_window(target: Tensor) -> None:
    height, width = target.shape[-2:]
    if min(height, width) < WINDOW:
        raise ValueError(f"SSIM needs frames of at least {WINDOW}x{WINDOW} pixels; got {height}x{width}")


def _is_differentiated(*tensors: Tensor) -> bool:
    recording = torch.is_grad_enabled()
    return any(
        (recording and x.requires_grad) or forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def errors(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The squared and the absolute error, each summed over a frame."""
    _check(predicted, target)
    difference = predicted.to(torch.promote_types(predicted.dtype, torch.float32)) - target
    squared, absolute = (x.sum(-1).double().sum((-2, -1)) for x in (difference.square(), difference.abs()))
    return squared, absolute


def decibels(mean_squared: Tensor, data_range: float) -> Tensor:
    """The PSNR of a mean squared error."""
    past_cap = 10 ** (-PSNR_CAP / 10 - 1)  # an error of exactly 0 would have a gradient of NaN
    return (-10 * (mean_squared / data_range**2).clamp(min=past_cap).log10()).clamp(max=PSNR_CAP)


def psnr(predicted: Tensor, target: Tensor, data_range: float = 1.0) -> Tensor:
    """Peak signal-to-noise ratio in dB, at most `PSNR_CAP`.

    Args:
        predicted: floats (..., C, H, W).
        target: floats of the same shape.
        data_range: the distance from black to white.

    Returns:
        float64 (...), one score a frame.
    """
    return decibels(errors(predicted, target)[0] / target.shape[-3:].numel(), data_range)


def _window_means(planes: Tensor) -> Tensor:
    """(..., H, W) to (..., H - 6, W - 6)."""
    means = planes.reshape(-1, 1, *planes.shape[-2:])
    for window in ((WINDOW, 1), (1, WINDOW)):
        means = avg_pool2d(means, window, stride=1)
    return means.view(*planes.shape[:-2], *means.shape[-2:])


def whole_windows(valid: Tensor) -> Tensor:
    """Which of `ssim_map`'s windows hold only valid cells, given booleans (..., H, W)."""
    return _window_means((~valid).float()) == 0


def ssim_map(x: Tensor, y: Tensor, data_range: float = 1.0) -> Tensor:
    """The SSIM of every 7x7 window of (..., H, W), as (..., H - 6, W - 6), in the inputs' dtype."""
    _check_window(y)
    mean_x, mean_y, mean_xy, mean_squares = map(_window_means, (x, y, x * y, x * x + y * y))
    product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    first, second = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2 * (AREA - 1) / AREA
    luminance = (2 * product + first) / (squares + first)
    return luminance * (2 * (mean_xy - product) + second) / (mean_squares - squares + second)


class _Tile:
    """SSIM's sums for tiles of one shape, with no gradient. Buffers and views are made once, so a tile can be small.

    Window sums run over the flattened planes, for long loops, and the windows that wrap around are dropped
    at the end. All is float64, since the variances of flat areas cancel in float32.
    """

    def __init__(self, like: Tensor, data_range: float) -> None:
        planes, height, width = like.shape
        maps, spare, other = like.new_empty((3, 4, like.numel()), dtype=torch.float64)
        self.x, self.y, self.products, self.squares = maps.view(4, *like.shape)
        self.additions = []
        for stride, total in ((width, other), (1, maps)):  # 7 = 3 + 3 + 1, down and then across
            n = maps.shape[1]
            three, seven = spare[:, : n - 2 * stride], total[:, : n - 6 * stride]
            self.additions += [
                (three, maps[:, : n - 2 * stride], maps[:, stride : n - stride]),
                (three, three, maps[:, 2 * stride :]),
                (seven, three[:, : n - 6 * stride], three[:, 3 * stride : n - 3 * stride]),
                (seven, seven, maps[:, 6 * stride :]),
            ]
            maps = seven
        self.sum_x, self.sum_y, self.structure = maps[0], maps[1], maps[2:]
        self.luminance = spare[:2, : maps.shape[1]]  # like `structure`, a numerator over a denominator
        self.above, self.below = self.luminance
        whole = (planes, height - WINDOW + 1, width - WINDOW + 1)
        self.similarity = self.above.as_strided(whole, (height * width, width, 1))
        # SSIM's constants, scaled from means to sums. The second is spread over the pixels of a window.
        first = (0.01 * data_range * AREA) ** 2
        second = ((0.03 * data_range) ** 2 * (AREA - 1) + first / AREA) / AREA
        self.first, self.second = maps.new_full((), first), maps.new_full((), second)

    def sums(self, x: Tensor, y: Tensor) -> Tensor:
        """SSIM summed over the whole windows of each (H, W) plane."""
        x, y = self.x.copy_(x), self.y.copy_(y)
        torch.addcmul(self.second, x, y, value=2, out=self.products)
        torch.addcmul(self.second, x, x, out=self.squares).addcmul_(y, y)
        for total, left, right in self.additions:
            torch.add(left, right, out=total)
        x, y = self.sum_x, self.sum_y
        torch.addcmul(self.first, x, y, value=2, out=self.above)
        torch.addcmul(self.first, x, x, out=self.below).addcmul_(y, y)
        self.luminance.mul_(self.structure.sub_(self.luminance, alpha=1 / AREA))
        self.above.div_(self.below)
        return self.similarity.sum((1, 2))


def ssim(predicted: Tensor, target: Tensor, data_range: float = 1.0, valid: Tensor | None = None) -> Tensor:
    """Structural similarity as scikit-image has it: uniform 7x7 windows, sample covariance.

    Args:
        predicted: floats (..., C, H, W), at least 7x7.
        target: floats of the same shape.
        data_range: the distance from black to white.
        valid: booleans of the same shape. Windows that touch a false cell are left out, and a frame with
            no window left scores NaN.

    Returns:
        float64 (...), one score a frame.

    Example:
        >>> predicted = torch.rand(2, 3, 16, 16, requires_grad=True)
        >>> (1 - ssim(predicted, torch.rand(2, 3, 16, 16)).mean()).backward()
    """
    _check(predicted, target)
    _check_window(target)
    if not target.numel():
        return target.new_zeros(target.shape[:-3], dtype=torch.float64)
    if valid is None and not _is_differentiated(predicted, target):
        return _tiled_ssim(predicted, target, data_range)
    scores, axes = ssim_map(predicted.double(), target.double(), data_range), (-3, -2, -1)
    if valid is None:
        return scores.mean(axes)
    whole = whole_windows(valid)
    return torch.where(whole, scores, 0).sum(axes) / whole.sum(axes)


@torch.no_grad()
def _tiled_ssim(predicted: Tensor, target: Tensor, data_range: float) -> Tensor:
    """The mean of `ssim_map` over each frame, in little memory."""
    height, width = target.shape[-2:]
    tile = CPU_TILE * torch.get_num_threads() if target.device.type == "cpu" else GPU_TILE
    planes, rows, halo = max(1, tile // (height * width)), max(32, tile // width), WINDOW - 1
    x, y = predicted.flatten(0, -3), target.flatten(0, -3)
    sums = x.new_zeros(len(x), dtype=torch.float64)
    tiles: dict[torch.Size, _Tile] = {}
    for top in range(0, height - halo, rows):
        strips = (frames[:, top : top + rows + halo].split(planes) for frames in (x, y))
        for total, left, right in zip(sums.split(planes), *strips, strict=True):
            if left.shape not in tiles:
                tiles[left.shape] = _Tile(left, data_range)
            total += tiles[left.shape].sums(left, right)
    return sums.view(target.shape[:-2]).mean(-1) / ((height - halo) * (width - halo))
