"""Which axis of an array is which: from `--axes`, else from the axes' names, else from the shape.

An order has a letter for each axis: N (clip), T, C, H, W, or 1 for an axis of one value that means nothing.
Without T, the array is a single frame.
"""

from contextlib import suppress
from itertools import permutations

import numpy as np

from fastvp.data.containers.array import Array
from fastvp.data.source import Unreadable

_USUAL = {2: ["HW"], 3: ["THW"], 4: ["THWC", "TCHW", "CTHW"], 5: ["NTHWC", "NTCHW", "NCTHW"]}
_TIME_LAST = {2: [], 3: ["HWT"], 4: ["HWCT"], 5: ["NHWCT", "NCHWT", "HWCTN"]}


def find_axes(array: Array, channels: int, given: str | None, one_of_many: bool = False) -> str:
    """The axis order, or a ValueError that lists the plausible ones.

    `one_of_many` says that there are other arrays like it, so that it may be one frame of a sequence.
    """
    if given:
        return _spread(given, array)
    orders = _by_names(array, channels) or _by_shape(array, channels, one_of_many)
    if len(orders) > 1 or orders[0].endswith("?"):
        hints = " or ".join(order.rstrip("?").replace("1", "") for order in orders)
        raise ValueError(
            f"the axis order of {array}, of shape {array.shape}, is ambiguous; set --axes, such as {hints} "
            "(N counts clips and T frames)"
        )
    return orders[0]


def _spread(given: str, array: Array) -> str:
    """`given`, which may leave out the axes of one value."""
    if len(given) == len(array.shape):
        return given
    if len(given) != sum(size > 1 for size in array.shape):
        raise ValueError(f"--axes {given} does not fit {array}, whose shape is {array.shape}")
    letters = iter(given)
    return "".join(next(letters) if size > 1 else "1" for size in array.shape)


def _by_names(array: Array, channels: int) -> list[str]:
    """The orders that the axes' names allow, if they say enough. One that ends in ? needs the user's word."""
    shape, labels = array.shape, list(array.labels)
    has_plane = labels.count("H") == labels.count("W") == 1
    if not has_plane:
        if "T" not in labels:
            return []
        rest = [i for i, label in enumerate(labels) if label in "HWZ?"]
        if len(rest) > 2 and shape[rest[-1]] <= 4:
            labels[rest.pop()] = "?"
        if len(rest) < 2:
            return []
        labels = ["?" if label in "HW" else label for label in labels]
        labels[rest[-2]], labels[rest[-1]] = "WH" if array.labels[rest[-2]] == "W" else "HW"
    for i, label in enumerate(labels):
        if label not in "HW" and shape[i] == 1 and (label != "T" or labels.count("T") > 1):
            labels[i] = "1"
    colours = (3, 4) if channels in (1, 3) else ()
    labels = [
        "Z"
        if (label in "NTC" and labels.count(label) > 1) or (label == "C" and size not in (channels, *colours))
        else label
        for label, size in zip(labels, shape, strict=True)
    ]
    unknown = [i for i, label in enumerate(labels) if label in "Z?"]
    if "T" not in labels and [labels[i] for i in unknown].count("?") > 1:
        return []
    for i in unknown[:]:
        is_colour = labels[i] == "?" and shape[i] in colours and i in (1, len(shape) - 1)
        if labels[i] == "?" and "T" not in labels:
            labels[i] = "T"
        elif "T" in labels and "C" not in labels and (shape[i] == channels or is_colour):
            labels[i] = "C"
        else:
            continue
        unknown.remove(i)
    if not unknown:
        return ["".join(labels)]
    orders = []
    for letters in permutations([letter for letter in "TNC" if letter not in labels], len(unknown)):
        chosen = dict(zip(unknown, letters, strict=True))
        order = "".join(chosen.get(i, label) for i, label in enumerate(labels))
        if "T" in order or "N" not in order:
            orders.append(order + "?")
    if not orders:
        raise ValueError(
            f"{array}, of shape {shape}, has more axes than clips, time, channels, height and width"
        )
    return orders


def _by_shape(array: Array, channels: int, one_of_many: bool) -> list[str]:
    """The plausible orders. One that ends in ? needs the user's word."""
    shape = array.shape
    if len(shape) not in _USUAL:
        raise ValueError(f"{array} has shape {shape}; frames need two to five axes")

    def fits(axes: str) -> bool:
        sizes = dict(zip(axes, shape, strict=True))
        if "C" in axes:
            return sizes["C"] in (1, 2, 3, channels) or (axes[-1] == "C" and sizes["C"] == 4)
        return shape[-1] > 4 or len(shape) == 2

    orders = list(filter(fits, _USUAL[len(shape)]))
    time_last = list(filter(fits, _TIME_LAST[len(shape)]))
    if len(shape) == 3:
        if one_of_many and shape[2] <= 4 < min(shape[:2]):
            return ["HWC"]
        is_strip = shape[2] > 4 * max(shape[:2]) and max(shape[:2]) <= 2 * min(shape[:2])
        if shape[0] == shape[1] != shape[2] or is_strip or (array.column_major and shape[1] != shape[2]):
            return ["HWT"] if array.column_major and time_last and shape[0] == shape[1] else ["THW", "HWT"]
        if one_of_many and 1 < shape[0] == channels:
            return ["THW", "CHW"]
    elif len(shape) == 4 and orders in ([], ["CTHW"]):
        if array.column_major and time_last and not orders:
            return time_last
        return [*orders, "NTHW", "TNHW", "NHWT", *time_last]
    elif len(shape) == 5 and len(orders) == 1 and orders[0].startswith("NT") and _may_be_time_first(array):
        orders.append("TN" + orders[0][2:])
    return orders or [f"{order}?" for order in _USUAL[len(shape)] + time_last]


def _may_be_time_first(array: Array) -> bool:
    """Whether an array that could be (N, T, ...) looks like (T, N, ...): neighbours in time are the more alike."""
    first, second, *rest = array.shape
    if first < 2 or second < 2 or first > 2 * second or 0 in rest:
        return False
    middle = [slice(max(0, size // 2 - 2), size // 2 + 2) for size in (first, second)]
    with suppress(Unreadable):  # named when its frames are read
        sample = np.nan_to_num(
            array[*middle, *(slice(None, None, 1 + size // 128) for size in rest)].astype(float)
        )
        along_first, along_second = (np.abs(np.diff(sample, axis=axis)).mean() for axis in (0, 1))
        if max(along_first, along_second) > 2 * min(along_first, along_second):
            return bool(along_first < along_second)
    return first >= 5 and second >= max(100, 10 * first)
