"""The bare training step: what `fastvp train` runs and `fastvp bench` times."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastvp.metrics.losses import Loss
from fastvp.runs.recipes import OPTIMIZERS
from fastvp.runtime.precision import autocast, choose_dtype
from fastvp.runtime.torch_private import foreach_copy_
from fastvp.training.average import WeightAverage
from fastvp.training.muon import Muon, is_matrix
from fastvp.training.rollout import fill_masked, roll_out

WARM_UP_STEPS = 3


@dataclass
class _Graphs:
    """A captured step, with the tensors that it reads and writes."""

    backward: torch.cuda.CUDAGraph
    update: torch.cuda.CUDAGraph
    frames: Tensor
    targets: Tensor
    shared: Tensor  # what `TrainStep._backward` returned


class TrainStep:
    """Forward, the loss, backward and a fused optimiser, with no host synchronisation.

    On a GPU the step is captured at the first call, as two CUDA graphs. The sum over processes runs between
    them, so no collective is captured.

    Args:
        model: maps frames (B, T, C, H, W) to the next ones, and is already on its device.
        optimizer: "adam", "adamw", or "muon", which leaves biases and other vectors to AdamW.
        lr: the rate, until a call gives another.
        weight_decay: the optimiser's.
        loss: a sum that `fastvp.metrics.Loss` reads, or a function of (predicted, targets) that gives a mean.
        clip_norm: gradients are scaled down to at most this norm.
        average: the decay of an average of the weights, which `averaged` applies. 0 keeps none.
        masked: whether NaN marks cells that have no value. The model sees 0 there, and the loss skips them.
        precision: "auto", "float32" or "bfloat16". The weights keep their dtype.
        accumulate: splits each batch into this many passes.
        share: this process's fraction of a batch that is spread over the default process group. Below 1,
            gradients are summed over the group.
        graphs: whether to use CUDA graphs on a GPU.

    Example:
        >>> step = TrainStep(fastvp.create_model("mmvp-ucf-mini"), optimizer="muon", loss="l1")
        >>> clips = torch.rand(2, 7, 3, 32, 32)
        >>> loss = step(clips[:, :4], clips[:, 4:])  # three targets: trains through a rollout
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        loss: str | Callable[[Tensor, Tensor], Tensor] = "mse",
        clip_norm: float | None = None,
        average: float = 0.0,
        masked: bool = False,
        precision: str = "auto",
        accumulate: int = 1,
        share: float = 1.0,
        graphs: bool = True,
    ) -> None:
        if optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {', '.join(OPTIMIZERS)}; got {optimizer!r}")
        if masked and not isinstance(loss, str):
            raise ValueError("masked cells can be left out only of a loss that is given by name")
        self.model, self.accumulate, self.share = model, accumulate, share
        self.loss: Callable[..., Tensor] = Loss(loss) if isinstance(loss, str) else loss
        self.clip_norm, self.masked = clip_norm, masked
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise ValueError("the model has no parameter to train")
        self.device = next(iter(self.parameters.values())).device
        self.dtype = choose_dtype(precision, self.device)
        self.lr = torch.tensor(lr, device=self.device)  # a graph would freeze a Python number
        matrices = {name: p for name, p in self.parameters.items() if optimizer == "muon" and is_matrix(p)}
        others = [p for name, p in self.parameters.items() if name not in matrices]
        self.muon = Muon(matrices, self.lr, weight_decay) if matrices else None
        self.average = WeightAverage(model, average) if average else None
        self.optimizer = OPTIMIZERS[optimizer](
            [{"params": others}], lr=self.lr, weight_decay=weight_decay, fused=True
        )
        for p in others:  # made now, so that every tensor keeps one address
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
            moments = self.optimizer.state.get(p, {})
            tensors |= {f"optimizer.{name}.{key}": value for key, value in moments.items()}
        if self.muon:
            tensors |= {f"optimizer.{name}.momentum": x for name, x in self.muon.momenta().items()}
        if self.average:
            tensors |= {f"average.{name}": x for name, x in self.average.state().items()}
        return {name.replace("_orig_mod.", ""): x for name, x in tensors.items()}  # as if not compiled

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds the average of its weights, if one is kept."""
        return self.average.applied() if self.average else nullcontext()

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Copy in what `state` gave."""
        live = self.state()
        for name in sorted(live.keys() | saved.keys()):
            if name not in live or name not in saved or live[name].shape != saved[name].shape:
                raise ValueError(f"the saved state does not fit the model: they differ at {name}")
        for name, tensor in live.items():
            tensor.copy_(saved[name])

    def __call__(self, frames: Tensor, targets: Tensor, lr: float | None = None) -> Tensor:
        """Take one step, and return the whole batch's loss on the device.

        Args:
            frames: (B, T, C, H, W).
            targets: (B, horizon, C, H, W). Past the model's own number of frames, its predictions are fed
                back in, and the gradient flows through them.
            lr: the rate from this step on.
        """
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

    def _forget_gradients(self) -> None:
        for p in self.parameters.values():
            p.grad = None

    def _loss(self, frames: Tensor, targets: Tensor) -> Tensor:
        missing = valid = None
        if self.masked:
            frames, targets, missing, valid = fill_masked(frames, targets)
        with autocast(self.device, self.dtype):
            predicted = roll_out(self.model, frames, targets, missing).to(targets.dtype)
        return self.loss(predicted, targets) if valid is None else self.loss(predicted, targets, valid)

    def _backward(self, frames: Tensor, targets: Tensor) -> Tensor:
        """Fill the gradients. Returns what the processes sum: the loss, then any gradients to share."""
        self._forget_gradients()
        passes = min(self.accumulate, len(frames))
        total = torch.zeros(1, device=self.device)
        for observed, wanted in zip(frames.tensor_split(passes), targets.tensor_split(passes), strict=True):
            loss = self._loss(observed, wanted) * (self.share * len(observed) / len(frames))
            loss.backward()
            total += loss.detach()
        return torch.cat([total, *(g.flatten() for g in self._gradients())]) if self.share < 1 else total

    def _update(self, shared: Tensor) -> None:
        if self.share < 1:
            gradients = self._gradients()
            sums = shared[1:].split([g.numel() for g in gradients])
            foreach_copy_(gradients, [s.view(g.shape) for s, g in zip(sums, gradients, strict=True)])
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.clip_norm, foreach=True)
        self.optimizer.step()
        if self.muon:
            self.muon.step()
        if self.average:
            self.average.update()

    def _warm_up(self, frames: Tensor, targets: Tensor, stream: torch.cuda.Stream) -> None:
        """Let kernels compile and libraries allocate, then undo the steps."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([self.device]):
            for _ in range(WARM_UP_STEPS):
                self._update(self._backward(frames, targets))
        torch.cuda.synchronize()
        self.restore(before)
        self._forget_gradients()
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
