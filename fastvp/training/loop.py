"""The training loop: steps, reports, validations and saves."""

import math
import time
from contextlib import closing

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from fastvp.data import Dataset
from fastvp.models.presets import build
from fastvp.output.pictures import contact_sheet
from fastvp.runs.folder import LAST, RunFolder, Standing
from fastvp.runs.settings import Settings
from fastvp.runtime.precision import autocast
from fastvp.training.batches import Batches
from fastvp.training.evaluation import score
from fastvp.training.processes import on_first
from fastvp.training.progress import Display
from fastvp.training.step import TrainStep

#: The host waits for the device, to read the losses, after this many steps or seconds.
REPORT_STEPS, REPORT_SECONDS = 25, 1.0
#: Saves are this many seconds apart, or more where they would take over this share of the time.
SAVE_SECONDS, SAVE_SHARE = 15.0, 0.02


class Training:
    """One process's part of a run. Only the first process touches the folder."""

    def __init__(
        self, fabric: Fabric, folder: RunFolder, settings: Settings, dataset: Dataset, graphs: bool
    ) -> None:
        self.fabric, self.folder, self.dataset = fabric, folder, dataset
        self.recipe = recipe = settings.recipe
        self.batches = Batches(dataset.require("train"), recipe, fabric.global_rank, fabric.world_size)
        torch.manual_seed(recipe.seed)
        self.model = build(settings.model).to(fabric.device)
        self.step = TrainStep(
            self.model,
            optimizer=recipe.optimizer,
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            precision=recipe.precision,
            accumulate=recipe.accumulate,
            share=self.batches.share,
            graphs=graphs,
        )
        self.standing, self.saved_step = Standing(), 0
        self.total = recipe.total_steps(len(dataset.train))
        # Test clips choose no checkpoint: with no others held out, they are scored once, at the end.
        self.split = "val" if dataset.val else "test"
        self.held_out = getattr(dataset, self.split)
        self.val_every = recipe.validation_steps(len(dataset.train)) if dataset.val else self.total
        # All validations together score at most half as many clips as are trained on.
        allowed = self.total * recipe.batch_size // (2 * math.ceil(self.total / self.val_every))
        count = min(len(self.held_out), max(1, allowed))
        self.scored = [(2 * i + 1) * len(self.held_out) // (2 * count) for i in range(count)]
        self.losses: list[Tensor] = []
        self.board: SummaryWriter | None = None

    def resume(self) -> None:
        state, self.standing = on_first(self.fabric, self.folder.load)
        self.step.restore(state)
        self.saved_step = self.standing.step
        if self.fabric.is_global_zero:
            self.folder.publish(self.standing, self.model)

    def run(self, save_every: int | None = None) -> None:
        """Train to the end. `save_every` steps between saves replaces the rule by the clock."""
        first, start = self.fabric.is_global_zero, self.standing.step
        with Display(first, start / self.total) as display:
            display.say(self._plan())
            if first and start < self.total:
                self.board = SummaryWriter(str(self.folder.path / "tensorboard"), purge_step=start + 1)
            try:
                self._train(display, save_every)
            except FloatingPointError as error:
                kept = f"{self.folder.path / LAST} keeps step {self.saved_step}"
                if not self.saved_step:
                    kept = "nothing was saved"
                raise FloatingPointError(
                    f"{error}. Training stopped{f', and {kept}' if first else ''}. Try a lower --lr"
                ) from None
            finally:
                if self.board:
                    self.board.close()
            display.say(self._outcome())

    def _train(self, display: Display, save_every: int | None) -> None:
        standing, observed = self.standing, self.model.config.in_frames
        report_every = min(REPORT_STEPS, math.ceil(self.total / 10))
        report_at, save_at = 0.0, time.monotonic() + SAVE_SECONDS
        with closing(self.batches.over(range(standing.step, self.total), self.fabric.device)) as batches:
            for batch in batches:
                rate = self.recipe.rate(standing.step, self.total)
                self.losses.append(self.step(batch[:, :observed], batch[:, observed:], rate))
                standing.step += 1
                now = time.monotonic()
                validate = standing.step % self.val_every == 0 or standing.step == self.total
                save = validate or (standing.step % save_every == 0 if save_every else now > save_at)
                if save or standing.step % report_every == 0 or now > report_at:
                    self._report(display, rate)
                    report_at = time.monotonic() + REPORT_SECONDS
                if validate and self.scored:
                    self._validate(display)
                if save:
                    began = time.monotonic()
                    if self.fabric.is_global_zero:
                        self._save(batch[:1, :observed])
                    self.saved_step, now = standing.step, time.monotonic()
                    save_at = now + max(SAVE_SECONDS, (now - began) / SAVE_SHARE)

    def _save(self, frames: Tensor) -> None:
        """Weights can be finite and still overflow, which only the next step's loss would show."""
        with torch.no_grad(), autocast(self.fabric.device, self.step.dtype):
            works = self.model.eval()(frames).isfinite().all()
        self.model.train()
        if not works:
            raise FloatingPointError(f"the model's output is not finite after step {self.standing.step}")
        self.folder.save(self.step.state(), self.standing, self.model)

    def _report(self, display: Display, rate: float) -> None:
        losses, step = torch.stack(self.losses).tolist(), self.standing.step
        self.losses.clear()
        for number, loss in enumerate(losses, step - len(losses) + 1):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss} at step {number}")
        mean = sum(losses) / len(losses)
        text = f"step {step}/{self.total}  loss {mean:#.4g}"
        display.update(step / self.total, text, self.total * self.recipe.batch_size)
        if self.board:
            self.board.add_scalar("train/loss", mean, step)
            self.board.add_scalar("train/lr", rate, step)

    def _validate(self, display: Display) -> None:
        standing = self.standing
        if self.fabric.world_size > 1:  # score the running statistics that will be saved
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)

        def draw(done: float, predicted: Tensor, targets: Tensor) -> None:
            if self.board and done == 1:
                sheet = contact_sheet(targets[0], predicted[0], is_field=bool(self.dataset.scale))
                self.board.add_image(f"{self.split}/target_and_prediction", sheet, standing.step, None, "HWC")

        scores = score(
            self.fabric,
            self.model,
            self.held_out,
            self.scored,
            horizon=self.model.config.out_frames,
            batch_size=math.ceil(self.recipe.batch_size / (self.fabric.world_size * self.recipe.accumulate)),
            dtype=self.step.dtype,
            scale=self.dataset.scale,
            after_batch=draw,
        )["subsets"]["all"]
        standing.psnr, standing.baseline = scores["model"]["psnr"], scores["last_frame"]["psnr"]
        if self.split == "val" and (
            standing.best_psnr is None or scores["model"]["psnr"] > standing.best_psnr
        ):
            standing.best_psnr, standing.best_step = standing.psnr, standing.step
        if standing.step < self.total:
            display.say(f"step {standing.step}: {self._comparison()}")
        if self.board:
            for name in ("mse", "psnr", "ssim"):
                if scores["model"][name] is not None:
                    self.board.add_scalar(f"{self.split}/{name}", scores["model"][name], standing.step)
            self.board.add_scalar(f"{self.split}/psnr_of_last_frame", standing.baseline, standing.step)
            self.board.flush()

    def _plan(self) -> str:
        parameters = sum(p.numel() for p in self.model.parameters())
        precision = str(self.step.dtype).removeprefix("torch.")
        where = self.fabric.device.type
        if self.fabric.world_size > 1:
            where += f" in {self.fabric.world_size} processes"
        plan = f"{parameters:,} parameters, {self.total:,} steps at batch size {self.recipe.batch_size}"
        resumed = f"; resuming after step {self.standing.step}" if self.standing.step else ""
        return f"{plan}, {precision} on {where}{resumed}"

    def _comparison(self) -> str:
        standing = self.standing
        return (
            f"held-out PSNR {standing.psnr:.2f} dB; repeating the last frame gives {standing.baseline:.2f} dB"
        )

    def _outcome(self) -> str:
        lines = [f"saved in {self.folder.path}"]
        if self.standing.best_step not in (None, self.total):
            lines[0] += f"; the best is step {self.standing.best_step}, at {self.standing.best_psnr:.2f} dB"
        if self.scored:
            lines.append(
                f"{self._comparison()} ({len(self.scored)} of {len(self.held_out)} {self.split} clips)"
            )
        else:
            lines.append("no held-out PSNR: the data is too short to hold any clip out")
        return "\n".join(lines)
