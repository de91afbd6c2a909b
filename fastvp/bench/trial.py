"""One contender, set up to run one case."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.bench.case import Mode, Workload
from fastvp.bench.clock import elapsed
from fastvp.bench.contenders import Contender
from fastvp.ops.core.dispatch import backend
from fastvp.runtime.precision import autocast
from fastvp.training.step import WARM_UP_STEPS, TrainStep

Results = tuple[list[Tensor], list[Tensor | None]]


def tensors(output: Any) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else [x for x in output if x is not None]


def draw_targets(mode: Mode, outputs: list[torch.Size], device: torch.device) -> list[Tensor]:
    """A tensor for each output: the step's targets, or the gradients that flow back."""
    draw, generator = torch.rand if mode == "step" else torch.randn, torch.Generator(device).manual_seed(0)
    return [] if mode == "forward" else [draw(shape, generator=generator, device=device) for shape in outputs]


class Trial:
    """A contender with its own copy of a workload. `call` runs it once, and returns the outputs and the gradients.

    Args:
        contender: The backend, dtype and layout, and whether to compile or capture a graph.
        workload: What to run. It is copied.
        mode: Forward, backward or a training step.
        targets: From `draw_targets`, and the same for all contenders.
        device: Where to run.
    """

    def __init__(
        self,
        contender: Contender,
        workload: Workload,
        mode: Mode,
        targets: list[Tensor],
        device: torch.device,
    ) -> None:
        self.contender, self.mode, self.targets, self.device = contender, mode, targets, device
        workload = workload.to(device, contender.dtype, contender.layout)
        prepare = None if contender.baseline else workload.prepare
        self.preparation = 0.0 if prepare is None else elapsed(lambda: prepare(workload.module), device)
        self.inputs, self.parameters = workload.inputs, list(workload.module.parameters())
        self.leaves = [x.requires_grad_() for x in self.inputs if mode == "backward" and not workload.frames]
        self.module: Any = workload.module
        if contender.compiled:
            torch.compiler.reset()  # past its limit of recompilations, it would fall back to eager
            self.module = torch.compile(self.module, dynamic=False)
        self.incoming: list[Tensor] = []
        self.graph: tuple[torch.cuda.CUDAGraph, Results] | None = None
        self.call: Callable[[], Results] = self._replay if contender.graphs else self._eager
        if mode == "step":
            precision = str(contender.dtype).removeprefix("torch.")
            model = nn.Sequential(self.module)
            if contender.graphs:  # the peak is then that of the captured pass, without cuDNN's search
                model.register_forward_pre_hook(lambda *_: torch.cuda.reset_peak_memory_stats())
            self.step = TrainStep(model, lr=1e-5, precision=precision, graphs=contender.graphs)
            self.call = self._step

    @property
    def held_bytes(self) -> int:
        """What exists before a call: inputs, parameters and the optimiser's two moments."""
        copies = 3 if self.mode == "step" else 1
        return sum(x.nbytes for x in self.inputs) + copies * sum(p.nbytes for p in self.parameters)

    @property
    def graphed(self) -> bool:
        return self.step.graphed if self.mode == "step" else self.graph is not None

    @contextmanager
    def selected(self) -> Iterator[None]:
        """The process-wide settings under which `call` must run."""
        before = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = self.contender.name != "reference"
        try:
            with backend(self.contender.backend), torch.set_grad_enabled(self.mode != "forward"):
                yield
        finally:
            torch.backends.cudnn.benchmark = before

    def sample(self, calls: int) -> float:
        """Seconds a call, over that many in a row."""
        with self.selected():
            return elapsed(self.call, self.device, calls)

    def _eager(self) -> Results:
        with autocast(self.device, self.contender.dtype):
            outputs = tensors(self.module(*self.inputs))
        if self.mode == "forward":
            return outputs, []
        if not self.incoming:  # in the layout of the outputs, as the next layer would send them
            pairs = zip(outputs, self.targets, strict=True)
            self.incoming = [torch.empty_like(y).copy_(g) for y, g in pairs if y.requires_grad]
        roots = [y for y in outputs if y.requires_grad]
        gradients = torch.autograd.grad(
            roots, self.leaves + self.parameters, self.incoming, allow_unused=True
        )
        return [y.detach() for y in outputs], list(gradients)

    def _replay(self) -> Results:
        if self.graph is None:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):  # also restores the stream if capture fails
                for _ in range(WARM_UP_STEPS):
                    self._eager()
                torch.cuda.reset_peak_memory_stats()
                with torch.cuda.graph(graph, stream=stream):
                    results = self._eager()
            self.graph = graph, results
        self.graph[0].replay()
        return self.graph[1]

    def _step(self) -> Results:
        return [self.step(self.inputs[0], self.targets[0])], [p.grad for p in self.parameters]

    def flatten(self, results: Results) -> dict[str, Tensor]:
        """A float32 copy of each result. The parameters' gradients are one vector, as some are only rounding."""
        outputs, gradients = results
        named = {f"output {index}": y for index, y in enumerate(outputs)}
        pairs = zip(gradients, self.leaves + self.parameters, strict=False)
        filled = [torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs]
        named |= {f"gradient of input {index}": filled[index] for index in range(len(self.leaves))}
        if rest := filled[len(self.leaves) :]:
            named["gradient of the parameters"] = torch.cat([gradient.flatten() for gradient in rest])
        return {name: x.to(torch.float32, copy=True) for name, x in named.items()}
