"""The authors' MMVP `Model` and OpenSTL's `MMVP_Model`: where each keeps its parts, and what it returns."""

import copy
from typing import Any, ClassVar

from torch import Tensor, nn

from fastvp.patching.bypass import SizedBypass
from fastvp.patching.dense import Rrdb
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.pipeline import Parts, Size, predict, resized
from fastvp.patching.predictor import CHECKED_GRID, shrink_predictor
from fastvp.patching.probe import Trial


def _grids(sizes: Any) -> list[Size]:
    return [(int(height), int(width)) for height, width in sizes]


def _cells(holder: Any) -> list[int]:
    return [int(layer.downscale_factor) for layer in holder.feat_unshuffle]


def _softmax(logits: Tensor) -> Tensor:
    return logits.flatten(2).softmax(-1).view(logits.shape)


class _Host(SizedBypass):
    """A whole MMVP model."""

    written = ("feat_res",)
    #: Where the input has its height. The width follows it.
    height_axis: ClassVar[int]

    def read_settings(self, host: Any) -> None:
        try:
            self.parts(host), self.channels(host)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnsupportedError(f"it lacks a part or setting of MMVP ({error})") from None

    def parts(self, host: Any) -> Parts:
        """The host's networks and settings."""
        raise NotImplementedError

    def channels(self, host: Any) -> int:
        """The channels of a frame."""
        raise NotImplementedError

    def fits_clip(self, host: Any, frames: int, height: int, width: int) -> bool:
        """Whether `predict` treats clips of this size as the host does."""
        parts = self.parts(host)
        if frames < parts.observed or parts.frame_cell is None:
            return frames >= parts.observed
        rows, columns = (parts.shuffle * parts.frame_cell * n for n in parts.grids[0])
        if parts.frame_cell != parts.cells[0]:  # the hosts can resize frames to their own patches only
            return (height, width) == (rows, columns)
        # They compose frames of the built area in another shape without resizing them.
        return height == rows or height * width != rows * columns

    def shrink(self, twin: Any) -> None:
        parts = self.parts(twin)
        ratio = max(1, round(parts.grids[0][0] / max(1, parts.grids[1][0])))
        grids = [list(CHECKED_GRID), [max(1, n // ratio) for n in CHECKED_GRID]]
        shrink_predictor(parts.predictor)
        for module in list(twin.modules()):
            if "mat_size" in vars(module):
                module.mat_size = grids
            if isinstance(getattr(module, "config", None), dict):
                module.config = copy.copy(module.config)
                module.config["mat_size"] = grids
            # RRDBs are most of the work, and the host and its replacement call the same ones.
            module._modules.update(
                {n: nn.Identity() for n, m in module.named_children() if Rrdb.recognises(m)}
            )

    def frame_size(self, host: Any) -> Size:
        """The size of frames that fit the host's grids."""
        parts = self.parts(host)
        cell = parts.shuffle * (parts.frame_cell or parts.cells[0])
        return cell * parts.grids[0][0], cell * parts.grids[0][1]

    def shapes_like(self, twin: Any, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        axis, small = self.height_axis, self.frame_size(twin)
        sides = list(zip(shape[axis : axis + 2], self.frame_size(self.skeleton), small, strict=True))
        shifted = [fitting + size - built for size, built, fitting in sides]
        scaled = [fitting * size // built for size, built, fitting in sides]
        # The hosts branch on which of the frame and its features fit their grids.
        sizes = [shifted, scaled, [2 * side for side in small], [small[0] + 6, small[1] + 2]]
        sizes = [
            size for size in sizes if all(n // 2 <= s <= 2 * n for s, n in zip(size, small, strict=True))
        ]
        batches = min(shape[0], 2), min(shape[0], 4)
        return [(batch, *shape[1:axis], *size, *shape[axis + 2 :]) for batch in batches for size in sizes]


class AuthorsModel(_Host):
    """`Model` of the authors' code, which takes (B, T, H, W, C) and returns a dictionary."""

    kind = "MMVP model (authors')"
    height_axis = 2
    called = (
        "encoder",
        "filter_block_proj",
        "predictor",
        "decoder",
        "enhancer",
        "scale_fuser_1",
        "scale_fuser_2",
    )

    @staticmethod
    def recognises(module: Any) -> bool:
        return {"encoder", "predictor", "decoder", "enhancer", "feat_unshuffle"} <= module._modules.keys()

    def parts(self, host: Any) -> Parts:
        config = host.config
        return Parts(
            host.encoder, host.predictor, host.decoder, host.enhancer, int(host.prev_len),
            _grids(config["mat_size"]), 2 if config["shuffle_setting"] else 1, _cells(host),
            int(host.res_unshuffle.downscale_factor) if config["res_cat_img"] else None,
        )  # fmt: skip

    def channels(self, host: Any) -> int:
        return int(host.n_channel)

    def accepts(self, host: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if len(args) > 2 or any(
            name not in ("update_sim_matrix", "inference")[len(args) :] for name in kwargs
        ):
            return False
        config = host.config
        if config.get("pred_type", "highonly") != "highonly" or "prev_recon" in config.get("loss_list", ()):
            return False
        return x.dim() == 5 and self.fits_clip(host, x.shape[1], x.shape[2], x.shape[3])

    def run(self, host: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inference, parts = args[1] if len(args) == 2 else kwargs.get("inference", False), self.parts(host)

        def filtered(features: list[Any]) -> list[Tensor]:
            if not host.config["filter_block"]:
                return features[-2:]
            return [
                block(f if f.shape[2] * f.shape[3] == grid[0] * grid[1] else resized(f, grid))
                for block, f, grid in zip(host.filter_block_proj, features[-2:], parts.grids, strict=True)
            ]

        result = predict(parts, x.flatten(0, 1).movedim(-1, 1), x.shape[0], filtered, not inference)
        host.feat_res = result.sizes
        seen = [] if inference else [_softmax(logits) for logits in result.seen]
        return {
            "gt_sim_matrix": [matrices[:, parts.observed - 1 :].clone() for matrices in seen],
            "vis_sim_matrix": seen,
            "pred_sim_matrix": [_softmax(logits) for logits in result.future],
            "recon_img": result.images.movedim(1, -1),
            "middle_recon_img": result.decoded.movedim(1, -1),
            "teacher_feat": [],
            "student_feat": [],
        }

    def trials(self, twin: Any) -> list[Trial]:
        observed, size, channels = self.parts(twin).observed, self.frame_size(twin), self.channels(twin)
        return [
            Trial((2, observed + 1, *size, channels), True),
            Trial((1, observed, *size, channels), False, kwargs={"inference": True}),
        ]


class OpenStlModel(_Host):
    """OpenSTL's `MMVP_Model`, which takes and returns (B, T, C, H, W)."""

    kind = "MMVP model (OpenSTL)"
    height_axis = 3
    called = ("enc", "filter", "hid.predictor", "dec", "enhance", "hid.scale_fuser_1", "hid.scale_fuser_2")

    @staticmethod
    def recognises(module: Any) -> bool:
        return {"enc", "filter", "hid", "fuse", "dec", "enhance"} <= module._modules.keys()

    def parts(self, host: Any) -> Parts:
        return Parts(
            host.enc, host.hid.predictor, host.dec, host.enhance, int(host.hid.pre_seq_len),
            _grids(host.mat_size), 2, _cells(host.fuse), int(host.res_unshuffle.downscale_factor),
        )  # fmt: skip

    def channels(self, host: Any) -> int:
        return int(host.enhance.C_in)

    def accepts(self, host: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            not (args or kwargs) and x.dim() == 5 and self.fits_clip(host, x.shape[1], x.shape[3], x.shape[4])
        )

    def run(self, host: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        images = predict(self.parts(host), x.flatten(0, 1), x.shape[0], host.filter, False).images
        # OpenSTL reads channels-last values as channels-first, and its checkpoints were trained that way.
        return images.movedim(1, -1).reshape(x.shape[0], -1, *x.shape[2:])

    def trials(self, twin: Any) -> list[Trial]:
        observed, size, channels = self.parts(twin).observed, self.frame_size(twin), self.channels(twin)
        return [
            Trial((2, observed + 1, channels, *size), True),
            Trial((1, observed, channels, *size), False),
        ]
