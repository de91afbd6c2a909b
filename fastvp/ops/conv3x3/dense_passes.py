"""Forward and backward of dense blocks in a row, over any implementation of the narrow convolution.

A block lives in one buffer: each convolution reads a prefix of its channels and writes the next slice. The
weights are the rows of one block-triangular matrix, so backward is the mirror image: each slice's gradient is
one transposed convolution over a suffix of the gradients' buffer.
"""

from torch import Tensor

from fastvp.interfaces.conv3x3 import ConvPath, Epilogue, Geometry, Operand, empty_channels_last

#: A CPU takes as many images at a time as fill a buffer of this many values, which then stays in its cache.
CPU_GROUP = 2**22


class Passes:
    """`matrix` is (blocks, outputs, inputs, 3, 3). With `outer`, the row of blocks is a scaled residual too."""

    def __init__(
        self, path: ConvPath, matrix: Tensor, x: Tensor, growth: int, slope: float, scale: float, outer: bool
    ) -> None:
        self.path, self.growth, self.slope, self.scale, self.outer = path, growth, slope, scale, outer
        self.filters = empty_channels_last(matrix.shape, x).copy_(matrix).unsqueeze(3)
        images, self.width, height, width = x.shape
        self.blocks, self.channels = matrix.shape[:2]
        self.grown, self.geometry = self.channels - self.width, Geometry(height, width)
        fitting = CPU_GROUP // max(1, self.channels * height * width) if x.is_cpu else images
        self.group = max(1, min(fitting, images))
        self.groups = [slice(i, i + self.group) for i in range(0, images if x.numel() else 0, self.group)]

    def buffers(self, count: int, images: int, like: Tensor) -> Tensor:
        return self.path.empty((count, images, self.channels, *like.shape[2:]), like)

    def _factors(self, block: int) -> tuple[float, float]:
        """Of a block's last convolution, and of its input."""
        beta = self.scale if self.outer and block == self.blocks - 1 else 1.0
        return self.scale * beta, beta

    def forward(self, x: Tensor, bias: Tensor, buffers: Tensor, out: Tensor) -> None:
        conv, geometry, width, grown = self.path.conv, self.geometry, self.width, self.grown
        buffers[0, :, :width] = x
        for b, (buffer, filters) in enumerate(zip(buffers, self.filters, strict=True)):
            for row in range(0, grown, self.growth):
                rows, read = slice(row, row + self.growth), width + row
                target, epilogue = (
                    buffer[:, read : read + self.growth],
                    Epilogue(bias[b, rows], slope=self.slope),
                )
                conv(Operand(buffer[:, :read]), filters[rows, :read], target, geometry, False, epilogue)
            last, (alpha, beta) = b == self.blocks - 1, self._factors(b)
            shortcut = buffers[0, :, :width] if self.outer and last else None
            epilogue = Epilogue(bias[b, grown:], alpha, 1.0, buffer[:, :width], beta, shortcut)
            target = out if last else buffers[b + 1, :, :width]
            conv(Operand(buffer), filters[grown:], target, geometry, False, epilogue)

    def backward(
        self,
        grad: Tensor,
        buffers: Tensor,
        turns: Tensor,
        grad_x: Tensor,
        grad_matrix: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Fill `grad_x`, and add to the parameters' gradients.

        The buffers of `turns` alternate. They hold a block's gradients without its alpha, which is applied last.
        """
        path, geometry, width, grown, growth = self.path, self.geometry, self.width, self.grown, self.growth
        grad = path.conform(grad)
        turns[(self.blocks - 1) % 2, :, grown:] = grad
        for b in reversed(range(self.blocks)):
            buffer, grads, (alpha, beta) = path.conform(buffers[b]), turns[b % 2], self._factors(b)
            for row in range(grown, -1, -growth):
                columns = slice(width + row - growth if row else 0, width + row)
                feature, readers = buffer[:, columns], Operand(grads[:, row:])
                if row:
                    target = grads[:, row - growth : row]
                    epilogue = Epilogue(gate=Operand(feature, slope=self.slope))
                else:
                    target = turns[(b - 1) % 2, :, grown:] if b else grad_x
                    shortcut = grad if self.outer and b == 0 else None
                    epilogue = Epilogue(None, alpha, 1.0, grads[:, grown:], beta, shortcut)
                path.conv(readers, self.filters[b, row:, columns], target, geometry, True, epilogue)
                if grad_matrix is not None and grad_bias is not None:
                    weight, bias = path.weight_grad(Operand(feature), readers, geometry, row == 0)
                    grad_matrix[b, row:, columns].add_(weight.squeeze(2), alpha=alpha)
                    if bias is not None:
                        grad_bias[b].add_(bias, alpha=alpha)
