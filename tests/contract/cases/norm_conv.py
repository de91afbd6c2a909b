import torch

from fastvp.ops.conv3x3.norm_conv import norm_conv
from tests.contract.spec import Case


def arguments(
    shape=(2, 1, 1, 3, 5, 7),
    outputs=2,
    taps=(3, 3),
    bias=True,
    norm=True,
    residual=None,
    moments=True,
    **options,
):
    return dict(
        x=torch.randn(shape),
        weight=torch.randn(outputs, shape[3], *taps) / 3,
        bias=torch.randn(outputs) if bias else None,
        norm=torch.randn(3, shape[3]) if norm else None,
        residual=residual and torch.randn(residual),
        moments=moments,
        **{"slope": 0.1, **options},
    )


CASE = Case(
    op="norm_conv",
    call=norm_conv,
    arguments=arguments,
    variants={
        "empty": dict(shape=(0, 1, 1, 3, 5, 7), moments=False),
        "one": dict(shape=(1, 1, 1, 1, 1, 1), outputs=1, moments=False),
        "bare": dict(bias=False, norm=False, moments=False, slope=1.0),
        "activation-only": dict(norm=False),
        "stride": dict(shape=(2, 1, 1, 3, 7, 19), stride=2),
        "stride-even": dict(shape=(1, 1, 1, 2, 6, 32), stride=2),
        "stride-narrow": dict(shape=(4, 1, 1, 2, 3, 1), stride=2),
        "upsample-odd": dict(shape=(1, 1, 2, 3, 3, 10), size=(5, 19), residual=(1, 1, 2, 2, 5, 19)),
        "upsample-even": dict(shape=(1, 1, 1, 3, 3, 4), size=(6, 8)),
        "upsample-stride": dict(size=(9, 14), stride=2),
        "time": dict(shape=(2, 2, 2, 2, 3, 3), taps=(3, 3, 3), time_padding=1),
        "time-unpadded": dict(shape=(2, 4, 2, 2, 2, 3), taps=(3, 3, 3)),
        "tiles": dict(shape=(1, 1, 1, 2, 6, 210)),
        "wide": dict(shape=(1, 1, 1, 9, 3, 4), outputs=17),
    },
    many=dict(shape=(1, 1, 65_537, 1, 1, 2), outputs=1),
    parameters=("weight", "bias", "norm"),
    delicate=("time", "upsample-odd"),
)
