import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastvp.ops.composition.samples import STREAM_COMPOSE as CASE
from fastvp.ops.composition.samples import predict
from fastvp.ops.composition.stream_compose import stream_compose
from tests.contract.harness import Target, check, targets

pytestmark = pytest.mark.usefixtures("no_tf32")
fast = pytest.mark.parametrize("target", targets(where=lambda case: case.op == "stream_compose"))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """The past is streamed in several blocks too, as it is on a large grid."""
    monkeypatch.setattr("fastvp.ops.composition.stream_compose._DEFAULT_LOGITS", 1)


def test_any_grids_and_rows():
    draw = random.Random(0)
    for _ in range(25):
        fine, coarse = ((draw.randint(1, 11), draw.randint(1, 4)) for _ in range(2))
        given = CASE.arguments(frames=draw.randint(1, 4), fine=fine, coarse=coarse, rows=draw.randint(1, 14))
        check(Target(CASE, "torch", "cpu"), given)


@fast
def test_the_running_maximum_rises_and_falls_past_the_range_of_exp(target):
    given = CASE.arguments(batch=1, fine=(5, 2), coarse=(2, 1), rows=2)
    given["predict"] = lambda past: predict(past) + 300 * past[:, :, :, :1]
    check(target, given)


def test_predict_sees_every_row_once_and_no_more_than_asked():
    seen = []
    given = CASE.arguments(fine=(6, 5), rows=4)
    given["predict"] = lambda past: seen.append(past.shape[2]) or predict(past)
    stream_compose(**given)
    assert sum(seen) == 30 and max(seen) == 4


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_tensors_grow_with_the_patches_and_not_their_square():
    def largest(height):
        given = CASE.arguments(batch=1, fine=(height, 8), coarse=(height // 2, 4), rows=8)
        with Largest() as mode:
            stream_compose(**given)
        return mode.elements

    assert largest(32) <= 4 * largest(8) < 256**2 / 4


def test_refuses_to_drop_gradients():
    given = CASE.arguments()
    given["features"][1].requires_grad_()
    with pytest.raises(ValueError, match=r"features\[1\] requires grad"):
        stream_compose(**given)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"rows": 0}, "rows"), ({"predict": lambda past: past[..., 1:]}, "the result of predict")],
)
def test_wrong_arguments_are_named(change, words):
    with pytest.raises(ValueError, match=words):
        stream_compose(**CASE.arguments() | change)
