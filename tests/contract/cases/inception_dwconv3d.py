import torch

from fastvp.nn.depthwise import INCEPTION_KERNELS
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from tests.contract.spec import Case


def arguments(batch=2, kept=5, groups=(3, 2, 17, 4), size=(3, 5, 7), kernels=INCEPTION_KERNELS, bias=True):
    return dict(
        x=torch.randn(batch, kept + sum(groups), *size),
        weights=[torch.randn(count, 1, *kernel) for count, kernel in zip(groups, kernels, strict=True)],
        biases=[torch.randn(count) for count in groups] if bias else None,
    )


CASE = Case(
    op="inception_dwconv3d",
    call=inception_dwconv3d,
    arguments=arguments,
    variants={
        "one": dict(batch=1, kept=1, groups=(1, 1, 1, 1), size=(1, 1, 1)),
        "long": dict(batch=1, groups=(2, 2, 2, 2), size=(35, 13, 18), bias=False),
        "nothing kept": dict(kept=0, groups=(9,), kernels=((5, 3, 9),)),
        "pointwise": dict(groups=(2,), kernels=((1, 1, 1),)),
        "empty": dict(batch=0),
    },
    many=dict(batch=65_537, kept=1, groups=(1,), size=(2, 1, 1), kernels=((3, 1, 1),)),
    parameters=("weights", "biases"),
)
