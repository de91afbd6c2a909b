"""The products of a linear layer on a GPU: cuBLAS's, except where the Triton kernel has more to fuse."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fastvp.ops.linear import torch_path

if TYPE_CHECKING:
    from fastvp.kernels.linear.product import Tiles


@dataclass(frozen=True)
class TritonPath:
    """A `fastvp.ops.linear.operators.LinearPath`."""

    tiles: "Tiles"

    def product(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        if addend is None:
            return torch_path.product(a, b, bias, relu=relu)
        return self.tiles.product(a, b, bias, addend, relu=relu)[0]

    def hidden_gradient(
        self, grad: Tensor, weight: Tensor, hidden: Tensor, with_sums: bool
    ) -> tuple[Tensor, Tensor | None]:
        return self.tiles.product(grad, weight, gate=hidden, with_sums=with_sums)

    def parameter_gradients(self, grad: Tensor, x: Tensor, with_bias: bool) -> list[Tensor]:
        return torch_path.parameter_gradients(grad, x, with_bias)


def candidates(architecture: int) -> list[TritonPath]:
    """A path for each of the kernel's tiles. Triton is imported only here."""
    from fastvp.kernels.linear import product

    return [TritonPath(tiles) for tiles in product.candidates(architecture)]
