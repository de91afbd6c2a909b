"""A record of the tensor operations in one call of a forward, and the lists of those that the check trusts.

Agreeing on random inputs shows that two programs are equal only if neither does something special elsewhere. So a
replaced forward may use smooth arithmetic, the usual layers and rearrangements, and nothing that compares,
clamps, rounds or reads values.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fastvp.patching.errors import UnsupportedError
from fastvp.patching.outline import attributes
from fastvp.runtime.torch_private import tree_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("add radd iadd sub rsub isub mul rmul imul div truediv rtruediv itruediv rdiv neg pow")
#: What a block of layers may do.
LAYERS = _ARITHMETIC | _names(
    "conv2d conv3d leaky_relu relu silu group_norm pixel_shuffle cat concat concatenate clone contiguous"
)
#: Questions about a tensor's form, on whose answers a forward can branch.
FORM = _names("shape size dim ndim len numel dtype device")
_SELECTIONS = _names("getitem narrow split chunk")
#: What a whole model may do, if its path is compared at each new size.
MODELS = (
    LAYERS
    | FORM
    | _SELECTIONS
    | _names(
        """
        batch_norm linear conv_transpose2d interpolate pixel_unshuffle max_pool2d max_pool3d adaptive_max_pool3d
        matmul bmm mm einsum sum mean max amax norm normalize linalg_vector_norm linalg_norm cosine_similarity
        softmax log_softmax logsumexp exp log sqrt rsqrt square reciprocal tanh sigmoid
        reshape view view_as reshape_as flatten unflatten permute transpose movedim moveaxis T mT t squeeze
        unsqueeze expand expand_as repeat repeat_interleave stack unbind select flip setitem to type_as
        zeros ones empty zeros_like ones_like new_zeros new_ones
        """
    )
)
_VALUES = _names("item bool int float index tolist numpy array equal allclose any all gt ge lt le eq ne")


def _name(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Trace(TorchFunctionMode):
    """Records what a forward does outside the modules that its replacement calls too.

    Attributes:
        steps: Each operation's name, with those of its arguments that are not tensors or sizes. Two calls that
            take the same path have equal steps, whatever their sizes.
        read: The names of the parameters and buffers that it used, and "?" for any other tensor from outside.
    """

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.steps: list[tuple[Any, ...]] = []
        self.read: set[str] = set()
        self._module, self._depth = module, 0
        self._made = {id(x): x}  # holding the tensors keeps their ids from being used again
        self._held = {
            id(value): f"{path}.{name}".lstrip(".")
            for path, part in module.named_modules()
            for name, value in (part._parameters | part._buffers | attributes(part)).items()
            if isinstance(value, Tensor)
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        outputs = _tensors(result)
        if not self._depth:
            name, given = _name(func), tree_leaves((args, kwargs))
            self.read |= {self._held.get(id(x), "?") for x in _tensors(given) if id(x) not in self._made}
            kept = int | float if name in _ARITHMETIC else bool | float | str
            step = [name, *(value for value in given if isinstance(value, kept))]
            if (
                name in _SELECTIONS and outputs
            ):  # a crop may keep all of a small input, and not of a large one
                step += [len(outputs), outputs[0].shape[-2:] == args[0].shape[-2:]]
            self.steps.append(tuple(step))
        self._made |= {id(y): y for y in outputs if id(y) not in self._held}
        return result

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    @contextmanager
    def recording(self, called: Collection[str]) -> Iterator[None]:
        """Record, but not inside the modules at the paths in `called`, nor inside a BatchNorm."""
        with ExitStack() as stack:
            for path, part in self._module.named_modules():
                if isinstance(part, _BatchNorm) or any(f"{path}.".startswith(f"{name}.") for name in called):
                    stack.enter_context(part.register_forward_pre_hook(self._enter))
                    stack.enter_context(part.register_forward_hook(self._leave))
            with self:
                yield

    def require(self, allowed: Collection[str], replacement: "Trace") -> None:
        """Raise UnsupportedError unless it did only what is allowed, with tensors that the replacement reads."""
        if unread := sorted(self.read - (replacement.read - {"?"})):
            what = "a tensor from outside the module" if unread[0] == "?" else f"`{unread[0]}`"
            raise UnsupportedError(f"its forward reads {what}, which the fused op would not")
        for name, *_ in self.steps:
            if name not in allowed:
                if name in FORM:
                    raise UnsupportedError(f"its forward may branch on a tensor's size or type (`{name}`)")
                if name in _VALUES:
                    raise UnsupportedError(f"its forward may branch on a tensor's values (`{name}`)")
                raise UnsupportedError(f"its forward uses `{name}`, which may act otherwise on other inputs")
