"""The bare training step: what `fastvp train` runs and `fastvp bench` times."""

import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastvp.runs.recipes import OPTIMIZERS
from fastvp.runtime.precision import autocast, choose_dtype

WARM_UP_STEPS = 3


@dataclass
class _Graphs:
    """A captured step, with the tensors that it reads and writes."""

    backward: torch.cuda.CUDAGraph
    update: torch.cuda.CUDAGraph
    frames: Tensor
    targets: Tensor
    shared: Tensor


class TrainStep:
    """Forward, mean squared error, backward and a fused optimiser, with no host synchronisation.

    `accumulate` splits each batch into that many passes. `share` is this process's fraction of a batch that
    is spread over the default process group; gradients are then summed over the group. On a GPU the step is
    captured at the first call, as two CUDA graphs with that sum between them, so no collective is captured.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        precision: str = "auto",
        accumulate: int = 1,
        share: float = 1.0,
        graphs: bool = True,
    ) -> None:
        self.model, self.accumulate, self.share = model, accumulate, share
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        self.dtype = choose_dtype(precision, self.device)
        self.lr = torch.tensor(lr, device=self.device)  # a graph would freeze a Python number
        self.optimizer = OPTIMIZERS[optimizer](
            self.parameters.values(), lr=self.lr, weight_decay=weight_decay, fused=True
        )
        for p in self.parameters.values():  # made now, so that every tensor keeps one address
            self.optimizer.state[p] = {
                "step": torch.zeros((), dtype=torch.float32, device=self.device),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
        self._wants_graphs = graphs and self.device.type == "cuda"
        self._graphs: _Graphs | None = None

    @property
    def graphed(self) -> bool:
        """Whether calls replay CUDA graphs."""
        return self._graphs is not None

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes: the live ones, not copies."""
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, p in self.parameters.items():
            tensors |= {f"optimizer.{name}.{key}": value for key, value in self.optimizer.state[p].items()}
        return tensors

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Copy in what `state` gave."""
        live = self.state()
        for name in sorted(live.keys() | saved.keys()):
            if name not in live or name not in saved or live[name].shape != saved[name].shape:
                raise ValueError(f"the saved state does not fit the model: they differ at {name}")
        for name, tensor in live.items():
            tensor.copy_(saved[name])

    def __call__(self, frames: Tensor, targets: Tensor, lr: float | None = None) -> Tensor:
        """Take one step, and return the whole batch's loss on the device."""
        if lr is not None:
            self.lr.fill_(lr)
        graphs = self._graphs
        fits = graphs and (graphs.frames.shape, graphs.targets.shape) == (frames.shape, targets.shape)
        if self._wants_graphs and not fits:
            graphs = self._graphs = None  # frees the old graphs' memory
            with torch.cuda.device(self.device):
                graphs = self._graphs = self._capture(frames.clone(), targets.clone())
            self._wants_graphs = graphs is not None
        if graphs is None:
            shared = self._backward(frames, targets)
        else:
            graphs.frames.copy_(frames)
            graphs.targets.copy_(targets)
            graphs.backward.replay()
            shared = graphs.shared
        if self.share < 1:
            dist.all_reduce(shared)
        if graphs is None:
            self._update(shared)
        else:
            graphs.update.replay()
        return shared[0].clone()

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def _backward(self, frames: Tensor, targets: Tensor) -> Tensor:
        """Fill the gradients. Returns what the processes sum: the loss, then any gradients to share."""
        self.optimizer.zero_grad(set_to_none=True)
        passes = min(self.accumulate, len(frames))
        total = torch.zeros(1, device=self.device)
        for observed, wanted in zip(frames.tensor_split(passes), targets.tensor_split(passes), strict=True):
            with autocast(self.device, self.dtype):
                predicted = self.model(observed)
            weight = self.share * len(observed) / len(frames)
            loss = nn.functional.mse_loss(predicted.to(wanted.dtype), wanted) * weight
            loss.backward()
            total += loss.detach()
        return torch.cat([total, *(g.flatten() for g in self._gradients())]) if self.share < 1 else total

    def _update(self, shared: Tensor) -> None:
        if self.share < 1:
            gradients = self._gradients()
            sums = shared[1:].split([g.numel() for g in gradients])
            torch._foreach_copy_(gradients, [s.view(g.shape) for s, g in zip(sums, gradients, strict=True)])
        self.optimizer.step()

    def _warm_up(self, frames: Tensor, targets: Tensor, stream: torch.cuda.Stream) -> None:
        """Let kernels compile and libraries allocate, then undo the steps."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                self._update(self._backward(frames, targets))
        torch.cuda.synchronize()
        self.restore(before)
        self.optimizer.zero_grad(set_to_none=True)
        torch.cuda.synchronize()

    def _capture(self, frames: Tensor, targets: Tensor) -> _Graphs | None:
        """Capture a step without taking it. Gives None where graphs would not help."""
        stream = torch.cuda.Stream()
        self._warm_up(frames, targets, stream)
        backward, update = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        group = self.optimizer.param_groups[0]
        group["capturable"] = True  # set only here, as eager steps would warn of it
        try:
            # The outer block restores the stream if capture fails; "thread_local" lets a loader pin memory.
            with torch.cuda.stream(stream):
                with torch.cuda.graph(backward, stream=stream, capture_error_mode="thread_local"):
                    shared = self._backward(frames, targets)
                with torch.cuda.graph(update, backward.pool(), stream, capture_error_mode="thread_local"):
                    self._update(shared)
        except RuntimeError as error:
            warnings.warn(f"training without CUDA graphs, as capture failed: {error}", stacklevel=3)
            return None
        finally:
            group["capturable"] = False
        # Graphs keep their memory to themselves. A step this large is not bound by launches, and would leave
        # too little for validation.
        if torch.cuda.mem_get_info()[0] < free / 3:
            return None
        return _Graphs(backward, update, frames, targets, shared)
