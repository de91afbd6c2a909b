"""What the models share: the input check, padding, rollout and streaming."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from fastvp.models.settings import check_counts
from fastvp.models.stream import Stream
from fastvp.models.window import Window, crop_frames, keep_last, pad_frames
from fastvp.nn.fusion import is_unobserved
from fastvp.ops.core.checks import check_tensor

__all__ = ["PatchMotion", "VideoPredictor", "check_counts", "keep_last", "pad_frames"]


class PatchMotion(NamedTuple):
    """Where a model expects one patch of the last observed frame to go.

    Attributes:
        logits: (T', rows, columns), over the cells that it may go to in each predicted frame.
        side: The side of a cell, in pixels.
        patch: The patch's top and left, in pixels.
        origin: The top and left of the first cell, in pixels. It may lie outside the frame.
    """

    logits: Tensor
    side: int
    patch: tuple[int, int]
    origin: tuple[int, int] = (0, 0)


class VideoPredictor(nn.Module):
    """Maps `config.in_frames` frames of `config.channels` channels to the next `config.out_frames`.

    A subclass defines `config`, `multiple` and `predict`. So that rollouts and streams work on each frame only
    once, it may also define `observe` and `predict_from`, in the class that defines `predict`.

    Attributes:
        config: The model's settings, a frozen dataclass.
        training_size: The (H, W) that the model was trained at, or None. Checkpoints keep it.
        any_size: Whether the model does as well at sizes that it was not trained at.
    """

    config: Any
    training_size: tuple[int, int] | None = None
    any_size: ClassVar[bool] = False
    _observes: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if "predict" in vars(base))
        cls._observes = owner is not VideoPredictor and "predict_from" in vars(owner)

    @property
    def multiple(self) -> int:
        """Frames are padded to a multiple of this, and the output is cropped."""
        raise NotImplementedError

    def predict(self, frames: Tensor) -> Tensor:
        """One pass, from padded frames (B, T, C, H, W) to the next (B, T', C, H, W)."""
        raise NotImplementedError

    def observe(self, frames: Tensor, memory: Any) -> Any:
        """What `predict_from` needs of the last T frames.

        Args:
            frames: The newest padded frames (B, K, C, H, W): T of them at first, and then 1 to T.
            memory: The result of the previous call, which must be left as it is, or None at first.
        """
        raise NotImplementedError

    def predict_from(self, memory: Any) -> Tensor:
        """What `predict` gives for the last T frames that `observe` saw."""
        raise NotImplementedError

    def can_remember(self) -> bool:
        """Whether `observe` now treats each frame as `predict` would, whichever frames come with it."""
        return True

    def remembers(self) -> bool:
        """Whether `observe` and `predict_from` may stand in for `predict`: never for one that was replaced."""
        return self._observes and "predict" not in self.__dict__ and self.can_remember()

    def has_own_forward(self) -> bool:
        """Whether calling the model does just what `VideoPredictor.forward` says: no override, and no hooks."""
        overridden = type(self).forward is not VideoPredictor.forward
        return not overridden and is_unobserved(self)

    def patch_motion(self, frames: Tensor, y: int, x: int) -> PatchMotion:
        """Where the patch under a pixel goes, for one clip (1, T, C, H, W), if the model predicts motion."""
        raise NotImplementedError

    def check_frames(self, frames: Tensor) -> None:
        """Require a batch of clips (B, T, C, H, W) that this model takes."""
        check_tensor("frames", frames, ("B", self.config.in_frames, self.config.channels, "H", "W"))
        if frames.shape[-2] == 0 or frames.shape[-1] == 0:
            raise ValueError(f"frames must be at least 1x1 pixels; got {tuple(frames.shape)}")

    def check_horizon(self, horizon: int | None) -> int:
        """The number of frames to predict: `horizon`, or else the model's own."""
        if horizon is None:
            return self.config.out_frames
        if not isinstance(horizon, int) or horizon < 1:
            raise ValueError(f"horizon must be a whole number of at least 1; got {horizon!r}")
        return horizon

    def forward(self, frames: Tensor, horizon: int | None = None) -> Tensor:
        """Predict the frames that follow each clip.

        Args:
            frames: (B, T, C, H, W) on 0..1, of any height and width.
            horizon: How many frames to predict. Fewer than `config.out_frames` are cut from one pass, and more
                are rolled out, by feeding predictions back in.

        Returns:
            (B, horizon, C, H, W), not clipped.
        """
        self.check_frames(frames)
        horizon = self.check_horizon(horizon)
        if horizon > self.config.out_frames:
            return Window(self, frames).following(horizon)
        output = self.predict(pad_frames(frames, self.multiple))
        return crop_frames(output, frames.shape[-2], frames.shape[-1])[:, :horizon].contiguous()

    def _save_pretrained(self, save_directory: Path) -> None:
        """How `PyTorchModelHubMixin` writes the weights, if it is mixed in after the model's class."""
        from fastvp.models.checkpoint.files import save_any

        save_any(self, save_directory / "model.safetensors")

    def stream(self, horizon: int | None = None) -> Stream:
        """Predict along a video that arrives a frame at a time, working on each frame only once.

        Args:
            horizon: How many frames to predict after each one. Default: `config.out_frames`.

        Example:
            >>> stream = model.eval().stream(horizon=1)
            >>> for frame in video:  # (B, C, H, W)
            ...     following = stream.push(frame)  # None at first, then (B, 1, C, H, W)
        """
        self.check_horizon(horizon)
        return Stream(self, horizon)
