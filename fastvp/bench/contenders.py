"""Who is timed: fastvp, its PyTorch paths alone, the reference, and the variants that make tuned PyTorch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch

from fastvp.bench.case import Case, Layout

LAYOUTS: tuple[Layout, ...] = ("contiguous", "channels-last")
NAMES = (
    "reference",
    *(f"{kind}-{layout}" for kind in ("eager", "graphs") for layout in LAYOUTS),
    "compiled",
    "fastvp",
    "fastvp-graphs",
    "plain",
    "torch",
)
#: Ends the name of a contender's float32 twin, in a case that allows any precision.
FLOAT32 = "-float32"


def is_ours(name: str) -> bool:
    """Whether a contender runs fastvp's code. The others are baselines."""
    return name.startswith(("fastvp", "plain", "torch"))


@dataclass(frozen=True)
class Contender:
    """One way to run a case. `extras` says whether it gets the case's settings for fastvp alone."""

    name: str
    backend: str
    dtype: torch.dtype
    layout: Layout
    graphs: bool = False
    compiled: bool = False
    extras: bool = False

    @property
    def baseline(self) -> bool:
        return not is_ours(self.name)

    def is_among(self, names: Collection[str]) -> bool:
        """Whether it is chosen. A float32 twin is chosen with its original."""
        return self.name.removesuffix(FLOAT32) in names


def contenders(case: Case, device: torch.device, layouts: Sequence[Layout] = LAYOUTS) -> list[Contender]:
    """All that can run the case, in the order of their first calls.

    The baselines are first because cuDNN keeps the first plan that it makes for a shape.
    """
    gpu = device.type == "cuda"
    stock = Contender("reference", "reference", case.dtype, case.layout)
    ours = replace(stock, name="fastvp", backend="auto", extras=True)
    variants = [replace(stock, name=f"eager-{layout}", layout=layout) for layout in layouts]
    variants += [replace(stock, name=f"graphs-{layout}", layout=layout, graphs=True) for layout in layouts]
    variants += [replace(stock, name="compiled", graphs=gpu, compiled=True)]
    variants += [ours, replace(ours, name="fastvp-graphs", graphs=True)]
    found = [replace(stock, dtype=torch.float32, layout="contiguous")]
    for variant in variants:
        if variant.graphs and not (gpu and (case.graphs or variant.baseline)):
            continue
        found.append(variant)
        if case.any_precision and case.dtype != torch.float32:
            found.append(replace(variant, name=variant.name + FLOAT32, dtype=torch.float32))
    if not gpu:  # on a GPU these differ from the reference by cudnn.benchmark
        found[1:] = [each for each in found[1:] if replace(each, name="reference") != found[0]]
    if case.extras:
        found.append(replace(ours, name="plain", extras=False))
    return [*found, replace(ours, name="torch", backend="torch")]


def choose_names(
    case: Case, device: torch.device, patterns: Sequence[str] = (), full: bool = False
) -> set[str]:
    """The contenders that the names or globs match. With none, those that the case has by default."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in NAMES):
            raise ValueError(f"no contender matches {pattern!r}; choose from {', '.join(NAMES)}")
    if patterns:
        return {name for name in NAMES if any(fnmatchcase(name, pattern) for pattern in patterns)}
    names = set(NAMES)
    is_model = "preset" in case.settings or case.group == "host"
    quick_to_compile = device.type == "cuda" and not is_model and case.group != "sweep"
    if not (full or quick_to_compile):
        names.remove("compiled")
    if case.group == "small":
        names.remove("plain")
    if case.group in ("sweep", "host"):
        names.remove("torch")
    if case.name.startswith("sweep/tiny/"):  # these measure dispatch, which a graph would hide
        names = {name for name in names if "graphs" not in name and name != "compiled"}
    return names
