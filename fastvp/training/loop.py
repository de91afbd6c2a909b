"""The training loop: steps, reports, validations and saves."""

import math
import time
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor, nn

from fastvp.data import to_float
from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.edits import unwrapped, why_not_saved
from fastvp.runs.folder import LAST, Record, RunFolder
from fastvp.runs.logs import Logs
from fastvp.runs.settings import Settings
from fastvp.runs.state import Status
from fastvp.runtime.precision import autocast, dtype_name
from fastvp.training.batches import Batches
from fastvp.training.compiling import compile_kernels
from fastvp.training.corpus import Corpus
from fastvp.training.datasets import derive_seed
from fastvp.training.evaluation import evaluating
from fastvp.training.processes import Processes
from fastvp.training.progress import Display
from fastvp.training.step import TrainStep
from fastvp.training.validation import Validation

#: The host waits for the device, to read the losses, after this many steps or seconds.
REPORT_STEPS, REPORT_SECONDS = 25, 1.0
#: Saves are this many seconds apart, or more where they would take over this share of the time.
SAVE_SECONDS, SAVE_SHARE = 15.0, 0.02


class Training:
    """One process's part of a run. Only the first process touches the folder.

    Args:
        processes: all of them make this object and call `run`.
        folder: the run's, already locked.
        settings: the run's.
        model: trained in place.
        corpus: the data.
        previous: the record of the run to resume, or None to start one.
        loss: a function in place of the recipe's loss.
        graphs: whether to use CUDA graphs on a GPU.
    """

    def __init__(
        self,
        processes: Processes,
        folder: RunFolder,
        settings: Settings,
        model: nn.Module,
        corpus: Corpus,
        previous: Record | None,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None,
        graphs: bool,
    ) -> None:
        self.processes, self.folder, self.settings, self.corpus = processes, folder, settings, corpus
        self.recipe = recipe = settings.recipe
        self.clips = corpus.training_clips(settings)
        self.total = recipe.total_steps(len(self.clips))
        self.batches = Batches(self.clips, recipe, processes.rank, processes.count, corpus.workers)
        state, self.status = processes.on_first(folder.load) if previous else (None, Status())
        self.model = model.to(processes.device)
        if not model.training:  # layers that the caller froze in a training model stay frozen
            model.train()
        if isinstance(inner := unwrapped(model), VideoPredictor):
            inner.training_size = corpus.whole.sizes[0] if len(corpus.whole.sizes) == 1 else None
        self.is_standard = why_not_saved(model) is None
        self._share_model()
        self.step = TrainStep(
            model,
            optimizer=recipe.optimizer,
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            loss=loss or recipe.loss,
            clip_norm=recipe.clip_norm,
            average=recipe.average,
            masked=self.clips.masked,
            precision=self._precision(previous),
            accumulate=recipe.accumulate,
            share=self.batches.share,
            graphs=graphs,
        )
        self.status.precision = dtype_name(self.step.dtype)
        # An attention mask, say, is infinite from the start and is no sign of divergence.
        self.infinite = {name for name, x in self.step.state().items() if x.isinf().any()}
        if state is not None:
            self.step.restore(state)
        self.saved_step = self.status.step
        self.validation = self._plan_validation(previous)
        self.losses: list[Tensor] = []
        self.logs: Logs | None = None

    def _share_model(self) -> None:
        """Give every process the first one's weights and running statistics."""
        for tensor in self.model.state_dict().values() if self.processes.count > 1 else ():
            torch.distributed.broadcast(values := tensor.contiguous(), 0)
            tensor.copy_(values)

    def _precision(self, previous: Record | None) -> str:
        """A resumed run keeps what "auto" came to. In format 1, which doesn't say, a CPU's was float32."""
        if previous is None or self.recipe.precision != "auto":
            return self.recipe.precision
        return self.status.precision or ("float32" if self.processes.device.type == "cpu" else "auto")

    def _plan_validation(self, previous: Record | None) -> Validation | None:
        """An extended run scores the clips that it began with, so that its best PSNR still compares."""
        if self.corpus.held_out is None:
            return None
        plan = self.corpus, self.clips, self.settings
        count = self.status.scored_clips if self.corpus.split == "val" else None
        if previous and count is None and self.corpus.split == "val":
            count = Validation(*plan, count=1).affordable(previous.settings.recipe)
        validation = Validation(*plan, count=count)
        self.status.scored_clips = len(validation.indices)
        return validation

    def run(self, save_every: int | None = None) -> Status:
        """Train to the end. `save_every` steps between saves replaces the rule by the clock."""
        first, start = self.processes.is_first, self.status.step
        if self.is_standard and start < self.total:
            self._compile()
        with Display(first, start / self.total) as display:
            display.say(self._plan())
            if first and start:  # a kill may have come between the state and the checkpoints
                with self.step.averaged():
                    self.folder.publish(self.status, self.model, self.is_standard)
            if first and start < self.total:
                self.logs = Logs(self.folder.path, start, self.corpus.split)
            try:
                self._train(display, save_every)
            except FloatingPointError as error:
                kept = f"{self.folder.path / LAST} keeps step {self.saved_step}"
                if not self.saved_step:
                    kept = "nothing was saved"
                raise FloatingPointError(
                    f"{error}. Training stopped{f', and {kept}' if first else ''}. Try a lower --lr"
                ) from None
            display.say(self._outcome())
        if self.step.average:
            self.step.average.apply()
        self._share_model()
        self.model.eval().zero_grad()
        return self.status

    def _compile(self) -> None:
        """Compile the kernels of one pass of a step."""
        count = math.ceil(len(self.batches.slots) / self.recipe.accumulate)
        clips = to_float(self.clips.batch([0] * count).to(self.processes.device))
        compile_kernels(
            self.model, clips, self.settings.model.in_frames, self.step.dtype, self.processes.is_first
        )

    def _seed_step(self) -> None:
        """Dropout and the like depend on the step, so that they are the same after resuming."""
        device, seed = (
            self.processes.device,
            derive_seed(self.recipe.seed, self.status.step, self.processes.rank),
        )
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def _train(self, display: Display, save_every: int | None) -> None:
        status, observed = self.status, self.settings.model.in_frames
        report_every = min(REPORT_STEPS, math.ceil(self.total / 10))
        validate_every = self.validation.interval if self.validation else self.total
        began = time.monotonic() - status.seconds
        report_at, save_at = 0.0, time.monotonic() + SAVE_SECONDS
        with closing(self.batches.over(range(status.step, self.total), self.processes.device)) as batches:
            for batch in batches:
                rate = self.recipe.rate(status.step, self.total)
                self._seed_step()
                self.losses.append(self.step(batch[:, :observed], batch[:, observed:], rate))
                status.step += 1
                now = time.monotonic()
                validate = status.step % validate_every == 0 or status.step == self.total
                save = validate or (status.step % save_every == 0 if save_every else now > save_at)
                if save or status.step % report_every == 0 or now > report_at:
                    row = {"loss": self._report(display), "lr": rate}
                    status.seconds = round(time.monotonic() - began, 2)
                    row |= self._validate(display) if validate else {}
                    if self.logs:
                        self.logs.add_row(status.step, status.seconds, row)
                    report_at = time.monotonic() + REPORT_SECONDS
                if save:
                    before = time.monotonic()
                    if self.processes.is_first:
                        self._save(batch[:1, :observed])
                    self.saved_step, now = status.step, time.monotonic()
                    save_at = now + max(SAVE_SECONDS, (now - before) / SAVE_SHARE)

    def _save(self, frames: Tensor) -> None:
        """The state goes first: whatever a kill then leaves unwritten, resuming publishes again."""
        state, step = self.step.state(), self.status.step
        # Weights can be finite and still overflow, which only the next step's loss would show.
        with evaluating(self.model), autocast(self.processes.device, self.step.dtype):
            if not self.model(frames.nan_to_num()).isfinite().all():
                raise FloatingPointError(f"the model's output is not finite after step {step}")
        state = {name: tensor.cpu() for name, tensor in state.items()}
        for name, tensor in state.items():
            if name not in self.infinite and not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite after step {step}")
        self.folder.save(state, self.status)
        with self.step.averaged():
            self.folder.publish(self.status, self.model, self.is_standard)

    def _report(self, display: Display) -> float:
        """Show the mean loss since the last report, and return it."""
        losses, step = torch.stack(self.losses).tolist(), self.status.step
        self.losses.clear()
        for number, loss in enumerate(losses, step - len(losses) + 1):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss} at step {number}")
        mean = sum(losses) / len(losses)
        text = f"step {step}/{self.total}  loss {mean:#.4g}"
        display.update(step / self.total, text, self.total * self.recipe.batch_size)
        return mean

    def _validate(self, display: Display) -> dict[str, float]:
        """Score the weights that will be saved. Returns the scores to log."""
        if self.validation is None:
            return {}
        status = self.status
        with self.step.averaged():
            self._share_model()
            scores, picture = self.validation.run(self.processes, self.model, self.step.dtype)
        psnr = status.psnr = scores["model"]["psnr"]
        status.baseline = scores["last_frame"]["psnr"]
        if self.corpus.split == "val" and (status.best_psnr is None or psnr > status.best_psnr):
            status.best_psnr, status.best_step = psnr, status.step
        if status.step < self.total:
            display.say(f"step {status.step}: {self._comparison()}")
        if self.logs and picture is not None:
            self.logs.add_picture(status.step, picture)
        row = {name: scores["model"][name] for name in ("psnr", "ssim", "mse")}
        return {name: x for name, x in (row | {"last_frame_psnr": status.baseline}).items() if x is not None}

    def _plan(self) -> str:
        parameters = sum(p.numel() for p in self.model.parameters())
        where = self.processes.device.type
        if self.processes.count > 1:
            where += f" in {self.processes.count} processes"
        plan = f"{parameters:,} parameters, {self.total:,} steps at batch size {self.recipe.batch_size}"
        if self.clips is not self.corpus.whole:
            height, width = self.clips.size(0)
            plan += f" on {'moving ' * self.recipe.moving_crops}crops of {height}x{width}"
        resumed = f"; resuming after step {self.status.step}" if self.status.step else ""
        return f"{plan}, {self.status.precision} on {where}{resumed}"

    def _comparison(self) -> str:
        status = self.status
        return f"held-out PSNR {status.psnr:.2f} dB; repeating the last frame gives {status.baseline:.2f} dB"

    def _outcome(self) -> str:
        lines, status = [f"saved in {self.folder.path}"], self.status
        if not self.is_standard:
            lines[0] += ", as state dicts: open them with safetensors.torch.load_file"
        if status.best_step not in (None, self.total):
            lines[0] += f"; the best is step {status.best_step}, at {status.best_psnr:.2f} dB"
        if self.validation:
            clips = (
                f"{len(self.validation.indices)} of {len(self.validation.clips)} {self.corpus.split} clips"
            )
            lines.append(f"{self._comparison()} ({clips})")
        elif self.corpus.split == "val":
            lines.append("no held-out PSNR: no val_data was given")
        else:
            lines.append("no held-out PSNR: the data is too short to hold any clip out")
        return "\n".join(lines)
