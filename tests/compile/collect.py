"""The launches that a preset makes on a GPU, found without a GPU and without arithmetic.

The model runs on fake CPU tensors, since autograd won't run on a device that is absent. Dispatch and the
operators' bodies are shown fake CUDA tensors of the same shapes and strides.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastvp.models.presets import PRESETS, build
from fastvp.ops.core.dispatch import Op, backend
from fastvp.ops.core.registration import OPERATORS
from fastvp.runs.recipes import RECIPES
from tests.contract.harness import CASES, Target, cast, leaves, mapped

#: The autocast dtype of each precision, and whether TF32 is allowed.
PRECISIONS = {
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "float32": (None, False),
    "tf32": (None, True),
}
FULL_HD = (1080, 1920)
FAKE = FakeTensorMode(allow_non_fake_inputs=True)


def on_cuda(arguments):
    def twin(x):
        if not x.is_cpu:
            return x
        storage = torch.empty(x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype, device="cuda")
        return storage.as_strided(x.shape, x.stride(), x.storage_offset()).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, twin, arguments)


class RunBodies(TorchDispatchMode):
    """Runs the Python body of each of our operators, which fake tensors would skip."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastvp":
            layouts = tree_map_only(
                torch.Tensor, lambda x: (x.dtype, x.shape, x.stride(), x.storage_offset()), args
            )
            if (key := (operator, repr(layouts))) not in self.seen:
                self.seen.add(key)
                with self, torch.no_grad():
                    OPERATORS[operator._opname].run(*on_cuda(args))
        return operator(*args, **(kwargs or {}))


@contextmanager
def pretend_gpu(tf32=False):
    """Inside, ops on new CPU tensors make the launches that they would make on a GPU."""
    peek = Op.peek

    def peek_on_cuda(op, *args):
        with torch.autocast("cpu", enabled=False):
            return peek(op, *on_cuda(args))

    with ExitStack() as stack:
        stack.enter_context(patch.object(Op, "peek", peek_on_cuda))
        stack.enter_context(patch("torch.cuda.get_device_capability", return_value=(8, 6)))
        stack.enter_context(patch("torch.cuda.is_current_stream_capturing", return_value=False))
        stack.enter_context(patch("fastvp.csrc.runtime.cuda.unavailable", return_value=None))
        stack.enter_context(
            patch.object(FakeTensor, "data_ptr", lambda x: x.storage_offset() * x.element_size())
        )
        for flags in (torch.backends.cudnn, torch.backends.cuda.matmul):
            stack.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
            flags.allow_tf32 = tf32
        stack.enter_context(FAKE)
        stack.enter_context(RunBodies())
        yield


def run_preset(name, precision):
    """A training step of the preset's recipe and a prediction, and for `mmvp-ucf` one at 1080p too."""
    preset, (dtype, tf32) = PRESETS[name], PRECISIONS[precision]
    clip = (preset.config.in_frames, preset.config.channels)
    with pretend_gpu(tf32):
        model = build(preset.config)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            output = model(torch.empty(RECIPES[name].batch_size, *clip, *preset.size))
        output.backward(torch.empty_like(output))
        model.eval()
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
            for size in [preset.size, FULL_HD] if name == "mmvp-ucf" else [preset.size]:
                model(torch.empty(1, *clip, *size))


def run_contract(precision):
    """Every call of the contract suite. Triton compiles sizes of 1, and odd ones, into kernels of their own."""
    dtype, tf32 = PRECISIONS[precision]
    for case in CASES.values():
        for name, settings in {"default": {}, **case.variants}.items():
            target, arguments = Target(case, "fused", "cpu"), case.arguments(**settings)
            if name in case.declines.get("triton", ()):
                continue
            with pretend_gpu(tf32), backend("fused"), torch.set_grad_enabled(case.differentiable):
                given = leaves(
                    target, mapped(arguments, lambda _, x: cast(FAKE.from_tensor(x), dtype or x.dtype))
                )
                for output in tree_leaves(case.call(**given)):
                    if output is not None and output.requires_grad:
                        output.backward(torch.empty_like(output), retain_graph=True)
