"""The named cases. Sizes follow the presets: a GPU takes each recipe's batch, and the CPU one or two clips."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from fastvp.bench import libraries, sampled
from fastvp.bench import workloads as w
from fastvp.bench.case import Case, Layout, Mode
from fastvp.bench.sweep import sweep
from fastvp.models.presets import PRESETS
from fastvp.runtime.precision import choose_dtype

LAST: Layout = "channels-last"
RESOLUTIONS = {
    "256": (256, 256),
    "512": (512, 512),
    "768": (768, 768),
    "1024": (1024, 1024),
    "1080p": (1080, 1920),
    "4k": (2160, 3840),
}
_SMALL_FRAMES = {
    "mmvp-ucf": (128, 128),
    "mmvp-ucf-mini": (128, 128),
    "mmvp-kth": (32, 64),
    "siam-human": (32, 64),
}


def _small(dense: Layout) -> list[Case]:
    """Every op and model. An op with no size here takes its family's typical sample."""
    cases = [
        Case("motion_matrices", w.motion_matrices, dict(shape=(1, 4, 32, 32, 32))),
        Case("compose", w.compose, dict(shape=(1, 4, 480, 16, 32))),
        Case("stream_compose", w.stream_compose, dict(shape=(1, 4, 480, 24, 32)), "forward"),
        Case("warp", w.warp, dict(shape=(2, 3, 256, 256)), extras=dict(fused=True)),
        Case("resize_matrices", w.resize_matrices, dict(batch=3, frames=1, grid=(32, 32))),
        Case("dense_block", w.dense_block, dict(shape=(2, 32, 128, 128)), layout=dense),
        Case("norm_conv", w.norm_conv, dict(shape=(1, 3, 256, 8, 32, 32), outputs=8), layout=dense),
        Case("batch_norm_act", w.batch_norm_act, dict(shape=(16, 64, 64, 64)), layout=LAST),
        Case("group_norm_silu", w.group_norm_silu, dict(shape=(10, 64, 64, 64)), layout=LAST),
        Case("mlp", w.mlp, dict(rows=512, widths=(640, 2560, 640))),
        Case("dwconv2d", w.dwconv2d, dict(shape=(20, 256, 16, 16), kernel=7, dilation=3), layout=LAST),
        Case("inception_dwconv3d", w.inception_dwconv3d, dict(shape=(2, 256, 10, 16, 16)), layout=LAST),
    ]
    cases = [replace(case, name=f"small/{case.name}") for case in cases]
    sized = {case.name for case in cases}
    cases += [case for case in sampled.cases("small", typical=True) if case.name not in sized]
    for preset in PRESETS:
        settings = dict(preset=preset, batch=1, size=_SMALL_FRAMES.get(preset, (32, 32)))
        cases.append(Case(f"small/step/{preset}", w.model, settings, "step", seconds=2))
    for preset, size in (("mmvp-ucf", (192, 192)), ("siam-mnist", (64, 64))):
        cases.append(
            Case(f"small/infer/{preset}", w.model, dict(preset=preset, batch=1, size=size), "forward")
        )
    return cases


def _layers(gpu: bool, dense: Layout) -> list[Case]:
    ucf, clips, human = (3, 16, 16) if gpu else (1, 2, 1)
    whole = Case("inception/siam-mnist/batch-16", w.inception, dict(shape=(16, 256, 10, 16, 16)), layout=LAST)
    return [
        Case("compose/mmvp-ucf", w.compose, dict(shape=(ucf, 4, 1920, 32, 32))),
        Case("compose/mmvp-kth", w.compose, dict(shape=(clips, 10, 256, 16, 16), ahead=20)),
        Case("motion_matrices/4096", w.motion_matrices, dict(shape=(3, 4, 32, 64, 64)), "forward"),
        Case(
            "motion_matrices/window",
            w.motion_matrices,
            dict(shape=(clips, 4, 16, 128, 128), radius=3),
            layout=LAST,
        ),
        Case("inception/siam-mnist", w.inception, dict(shape=(clips, 256, 10, 16, 16)), layout=LAST),
        *([] if gpu else [whole]),
        Case("inception/siam-human", w.inception, dict(shape=(human, 512, 4, 64, 64)), layout=LAST),
        Case("pair/siam-mnist", w.depthwise_pair, dict(shape=(10 * clips, 256, 16, 16)), layout=LAST),
        Case("pair/siam-human", w.depthwise_pair, dict(shape=(4 * human, 512, 64, 64)), layout=LAST),
        Case("rrdb/mmvp-ucf", w.rrdb, dict(shape=(4 * ucf, 32, 256, 256)), layout=dense),
        Case("predictor/mmvp-ucf", w.predictor, dict(batch=ucf, grid=(32, 32))),
    ]


def _models(gpu: bool) -> list[Case]:
    def step(name: str, preset: str, batch: int, **settings: object) -> Case:
        smaller = dict(batch=1, size=tuple(side // 2 for side in PRESETS[preset].size))
        settings = dict(preset=preset, batch=batch, **settings)
        return Case(f"step/{name}", w.model, settings, "step", smaller=smaller)

    cases = []
    for preset in PRESETS:
        recipe = 3 if preset.startswith("mmvp-ucf") else 16
        few = 2 if preset in ("siam-mnist", "siam-taxibj", "siam-weather") else 1
        cases.append(step(preset, preset, recipe if gpu else few))
    large = step("mmvp-ucf/1024", "mmvp-ucf", 1, size=(1024, 1024))
    cases += [
        step("mmvp-ucf/batch-16", "mmvp-ucf", 16) if gpu else step("mmvp-ucf/batch-3", "mmvp-ucf", 3),
        large,
        replace(large, name=f"{large.name}-recompute", extras=dict(recompute=True)),
    ]
    # The smaller size must take the same path: at 704x704, inference starts to run the predictor in pieces.
    in_pieces = dict(size=(704, 704))
    for name, size in RESOLUTIONS.items():
        settings = dict(preset="mmvp-ucf", batch=1, size=size)
        cases.append(Case(f"infer/mmvp-ucf/{name}", w.model, settings, "forward", smaller=in_pieces))
    modes: dict[str, Mode] = {"step/mmvp-local/1080p": "step", "infer/mmvp-local/1080p": "forward"}
    for name, mode in modes.items():
        settings = dict(preset="mmvp-local", batch=1, size=RESOLUTIONS["1080p"])
        cases.append(Case(name, w.model, settings, mode, smaller=dict(size=(270, 480))))
    settings = dict(preset="mmvp-ucf", size=RESOLUTIONS["512"])
    streamed = Case(
        "stream/mmvp-ucf", w.next_frame, settings, "forward", extras=dict(stream=True), graphs=False
    )
    return [*cases, replace(streamed, smaller=dict(size=(128, 128)))]


def all_cases(device: torch.device, seed: int = 0) -> list[Case]:
    """Every case for this device, with the sweep that `seed` draws.

    Outside the sweep, a GPU's cases are in the dtype that `fastvp train` takes on it, and the CPU's in float32.
    """
    gpu, best = device.type == "cuda", choose_dtype("auto", device)
    dtype = best if gpu else torch.float32
    dense: Layout = LAST if gpu else "contiguous"  # what the dense blocks hand each other
    large = _layers(gpu, dense) + _models(gpu) + libraries.installed(gpu)
    large = [replace(case, seconds=2 if gpu else 5) for case in large]
    cases = [replace(case, dtype=dtype) for case in _small(dense) + large]
    step = next(case for case in large if case.name == "step/mmvp-ucf")
    cases.append(replace(step, name="best/mmvp-ucf", dtype=best, any_precision=True))
    if dtype != torch.float32:
        largest = [case for case in large if case.name.endswith(("/1080p", "/4k"))]
        cases += [replace(case, name=f"{case.name}-float32") for case in largest]
    return cases + sweep(seed) + sampled.cases("sweep/tiny", typical=False)


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that each glob matches, in turn. A pattern that matches no whole name may match parts."""
    chosen = []
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(name, pattern)]
        found = found or [name for name in names if f"/{pattern.strip('/')}/" in f"/{name}/"]
        if not found:
            hint = ", and the host cases need spandrel, monai or timm" * pattern.startswith("host")
            raise ValueError(f"no case matches {pattern!r}; `fastvp bench --list` names them{hint}")
        chosen += found
    return list(dict.fromkeys(chosen))


def select(
    device: torch.device, patterns: Sequence[str] = (), full: bool = False, seed: int = 0
) -> list[Case]:
    """The cases that the patterns match. With none: the small cases, and if `full` the large ones."""
    cases = {case.name: case for case in all_cases(device, seed)}
    if patterns:
        return [cases[name] for name in matching(list(cases), patterns)]
    return [case for case in cases.values() if case.group == "small" or (full and case.group == "large")]
