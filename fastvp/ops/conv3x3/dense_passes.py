"""Forward and backward of dense blocks in a row, over any path of the narrow convolution.

A block lives in one buffer: each layer reads its first planes and writes the next ones. The weights are the rows
of one block-triangular matrix, so backward is the mirror image: the gradient of a layer's output is one
convolution over the last planes of a buffer of gradients, which are those of every layer that read it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fastvp.interfaces.conv3x3 import Activation, BlockLayout, ConvPath, Gate, Residual


@dataclass(frozen=True)
class DenseBlocks:
    """Dense blocks of one shape in a row.

    Attributes:
        path: Runs the convolutions.
        layout: The shape of a block.
        parameters: (blocks, size), in the layout's order.
        slope: Of the leaky ReLUs.
        scale: Of each block's last layer, which is added to the block's input.
        outer: Whether the whole row is scaled and added to its input too, as in an RRDB.
    """

    path: ConvPath
    layout: BlockLayout
    parameters: Tensor
    slope: float
    scale: float
    outer: bool

    def forward(self, x: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
        """The result, and the blocks' buffers. Unless they are kept for `backward`, those hold no images."""
        blocks, out = len(self.parameters), self.path.empty(x.shape, x)
        buffers = self._buffers(blocks, len(x) if keep else self._group(x), x)
        if x.numel():
            matrices, biases = self.path.pack(self.parameters, self.layout, x.dtype, mirrored=False)
            for images in self._groups(x):
                own = buffers[:, images] if keep else buffers[:, : len(x[images])]
                self._forward(self._planes(x[images]), matrices, biases, own, self._planes(out[images]))
        return out, buffers if keep else self._buffers(blocks, 0, x)

    def backward(self, grad: Tensor, buffers: Tensor, trained: bool) -> tuple[Tensor, Tensor]:
        """The gradients of the input and, in float32, of the parameters. The second is empty unless `trained`."""
        path, layout = self.path, self.layout
        grad_x = path.empty(grad.shape, grad)
        if not grad.numel():
            return grad_x, grad.new_zeros(self.parameters.shape if trained else 0).float()
        buffers = path.conform_planes(buffers)
        matrices, _ = path.pack(self.parameters, layout, grad.dtype, mirrored=True)
        parts = path.gradient_parts(layout, buffers) if trained else None
        scratch = self._buffers(min(len(buffers), 2), self._group(grad), grad)
        for images in self._groups(grad):
            incoming, outgoing = self._planes(path.conform(grad[images])), self._planes(grad_x[images])
            self._backward(
                incoming, matrices, buffers[:, images], scratch[:, : len(incoming)], outgoing, parts
            )
        if parts is None:
            return grad_x, grad.new_empty(0).float()
        return grad_x, path.unpack(parts, layout, self.scale, self._factors(len(buffers) - 1)[0])

    def _planes(self, images: Tensor) -> Tensor:
        return images.unflatten(1, (-1, self.layout.plane))

    def _buffers(self, count: int, images: int, like: Tensor) -> Tensor:
        planes = self.layout.channels // self.layout.plane
        return self.path.empty_planes((count, images, planes, self.layout.plane, *like.shape[2:]), like)

    def _group(self, x: Tensor) -> int:
        return max(1, self.path.images_at_once(len(x), self.layout.channels * x.shape[2] * x.shape[3]))

    def _groups(self, x: Tensor) -> Iterator[slice]:
        group = self._group(x)
        return (slice(start, start + group) for start in range(0, len(x), group))

    def _factors(self, block: int) -> tuple[float, float]:
        """What a block's last layer and its input are multiplied by. The last block takes on the outer scale."""
        outer_scale = self.scale if self.outer and block == len(self.parameters) - 1 else 1.0
        return self.scale * outer_scale, outer_scale

    def _forward(self, x: Tensor, matrices: Tensor, biases: Tensor, buffers: Tensor, out: Tensor) -> None:
        conv, plane, inputs = self.path.dense_conv, self.layout.plane, x.shape[1]
        *growing, (last_rows, _) = self.layout.layers()
        buffers[0, :, :inputs] = x
        for b, (buffer, matrix, bias) in enumerate(zip(buffers, matrices, biases, strict=True)):
            for rows, read in growing:
                target = buffer[:, read // plane : (read + self.layout.growth) // plane]
                conv(
                    buffer[:, : read // plane],
                    matrix[rows, :read],
                    target,
                    Activation(bias[rows], self.slope),
                )
            last = b == len(buffers) - 1
            shortcut = buffers[0, :, :inputs] if self.outer and last else None
            epilogue = Residual(bias[last_rows], buffer[:, :inputs], *self._factors(b), shortcut)
            conv(buffer, matrix[last_rows], out if last else buffers[b + 1, :, :inputs], epilogue)

    def _backward(
        self,
        grad: Tensor,
        matrices: Tensor,
        buffers: Tensor,
        scratch: Tensor,
        grad_x: Tensor,
        parts: Tensor | None,
    ) -> None:
        """Fill `grad_x`, and add to `parts`.

        The blocks take the two buffers of `scratch` in turn. All gradients inside a block are proportional to the
        factor of its last layer, so they are kept without it: it is applied to the input's gradient, and by
        `unpack` to the parameters'.
        """
        conv, layout, plane = self.path.dense_conv, self.layout, self.layout.plane
        *growing, (last_rows, _) = layout.layers()
        last = slice(last_rows.start // plane, None)
        scratch[(len(buffers) - 1) % 2, :, last] = grad
        for b in reversed(range(len(buffers))):
            buffer, grads, matrix = buffers[b], scratch[b % 2], matrices[b]
            for rows, column in reversed(growing):
                columns = slice(column, column + layout.growth)
                gate = Gate(buffer[:, column // plane : columns.stop // plane], None, self.slope)
                target = grads[:, rows.start // plane : rows.stop // plane]
                conv(grads[:, rows.stop // plane :], matrix[columns, rows.stop :], target, gate)
            epilogue = Residual(
                None, grads[:, last], *self._factors(b), grad if self.outer and b == 0 else None
            )
            conv(grads, matrix[: layout.width], scratch[(b - 1) % 2, :, last] if b else grad_x, epilogue)
            if parts is not None:
                self.path.dense_weight_grad(buffer, grads, layout, parts[b])
