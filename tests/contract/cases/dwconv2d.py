import torch

from fastvp.ops.depthwise.dwconv2d import dwconv2d
from tests.contract.spec import Case


def arguments(batch=2, channels=19, size=(7, 9), kernel=(3, 5), dilation=1, bias=True):
    return dict(
        x=torch.randn(batch, channels, *size),
        weight=torch.randn(channels, 1, *kernel),
        bias=torch.randn(channels) if bias else None,
        dilation=dilation,
    )


CASE = Case(
    op="dwconv2d",
    call=dwconv2d,
    arguments=arguments,
    variants={
        "one": dict(batch=1, channels=1, size=(1, 1)),
        "short": dict(size=(2, 3), kernel=(7, 7)),
        "dilated": dict(size=(16, 16), kernel=(7, 7), dilation=3),
        "dilated past the edge": dict(dilation=10),
        "long": dict(batch=1, channels=70, size=(70, 37), kernel=(1, 11), bias=False),
        "wide filter": dict(channels=3, size=(9, 20), kernel=(13, 21)),
        "frames": dict(size=(3, 5, 6), dilation=2),
        "empty": dict(batch=0),
    },
    many=dict(batch=65_537, channels=1, size=(1, 2), kernel=(1, 3)),
    parameters=("weight", "bias"),
)
