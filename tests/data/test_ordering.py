"""The order and the gaps that file names give."""

import random
from datetime import datetime, timedelta

import pytest

from fastvp.data.ordering import in_order
from tests.data.layouts import pan, write_frames
from tests.data.support import load


def stretches(names, frame_order=None):
    shuffled = random.Random(0).sample(names, len(names))
    found = in_order(((name, name) for name in shuffled), frame_order)
    return sorted(
        [*series.frames.values()][part.start : part.stop] for series in found for part in series.parts()
    )


def stamps(form, minutes, count=40, start=datetime(2020, 12, 31, 21)):
    return [(start + timedelta(minutes=minutes * k)).strftime(form).format(k=k) for k in range(count)]


@pytest.mark.parametrize(
    "names",
    [
        stamps("%Y%m%d%H%M", 5),
        stamps("%Y-%m-%d_%H-%M", 30),
        stamps("cam2_%Y%m%dT%H%M%SZ_v3", 7.5),
        stamps("%Y%m%d_%H", 180),
        stamps("%Y%m%d%H", 360),
        stamps("%Y_%m_%d", 1440),
        stamps("%m-%d-%Y", 1440),
        stamps("%d.%m.%Y %Hh%M", 600),
        stamps("%d%m%Y", 1440),
        stamps("%d%b%Y_%H%M", 10),
        stamps("%B %d %Y", 1440),
        stamps("raa01-rw_10000-%y%m%d%H%M-dwd", 5),
        stamps("%d-%m-%y", 1440),
        stamps("MOD11.A%Y%j", 1440),
        stamps("OR_ABI-M6C13_G16_s%Y%j%H%M%S4_e%Y%j%H%M%S9", 10),
        stamps("Screenshot %Y-%m-%d at %I.%M.%S %p", 25),
        stamps("%H%M", 3),
        stamps("%H-%M-%S", 0.25),
        stamps("%H%M%S.%f", 0.05 / 3),
        stamps("%Y%m%d_%H%M%S_%f", 0.005),
        stamps("img{k:03}_%Y%m%d_%H%M", 5),
        [f"sst_{2019 + k // 12}{k % 12 + 1:02}" for k in range(40)],
        [f"{2020 + k // 12}-{k % 12 + 1}-1" for k in range(40)],
        [f"t_{round(k * 0.05, 2)}" for k in range(40)],
        [f"t={k * 0.25:g}" for k in range(40)],
        [f"t_{k * 0.1 - 2:.1f}" for k in range(40)],
        [f"t_{k * 5e-5:.2e}" for k in range(40)],
        [f"{1305031102 + k / 30:.6f}" for k in range(40)],
        [f"{k}_score_{random.Random(k).random():.2f}" for k in range(40)],
        [f"{k:04}" for k in range(40, 80)],
        [f"v1.{k}" for k in range(1, 41)],
    ],
    ids=lambda names: names[1],
)
def test_names_are_ordered_and_spaced_as_times(names):
    assert stretches(names) == [names]
    assert stretches(names[:17] + names[19:]) == sorted([names[:17], names[19:]])


@pytest.mark.parametrize(
    ("form", "others", "frames"),
    [
        ("t{t:03}_z{o}", 5, 30),
        ("t{t}_z{o}", 12, 6),
        ("z{o}_t{t}", 30, 5),
        ("frame{t:04}_cam{o}", 2, 30),
        ("{t:04}_cam{o}", 2, 30),
        ("frame_{t:04}_{o}", 3, 30),
        ("video{o}_{t:02}", 30, 5),
        ("{o}_{t}", 3, 60),
        ("clip{o:02}_{t:02}", 3, 60),
        ("{o:02}_01_1{t}", 20, 10),
        ("{o:02}_{t:02}", 20, 12),
        ("2021063{o}_{t:04}", 1, 70),
        ("202106{o:02}_1200_{t:04}", 3, 20),
        ("20210630_{t:02}00_B{o:02}", 3, 20),
    ],
)
def test_a_second_index_gives_separate_videos(form, others, frames):
    videos = [[form.format(t=t, o=o + 1) for t in range(frames)] for o in range(others)]
    assert stretches([name for video in videos for name in video]) == sorted(videos)


def test_an_unclear_second_index_is_asked_about(tmp_path):
    videos = [[f"{t:03}_{o}" for t in range(12)] for o in range(3)]
    names = [name for video in videos for name in video]
    write_frames(tmp_path, pan(36), "{}.png", names)
    with pytest.raises(ValueError, match="--frame-order 1 or 2"):
        load(tmp_path)
    assert len(load(tmp_path, split="test", frame_order=1).test) == 24
    assert stretches(names, "1") == videos
    assert len(stretches(names, "2")) == 12


def test_an_ambiguous_date_is_asked_about():
    names = [f"{a:02}-{b:02}-2021" for a in range(1, 7) for b in range(1, 7)]
    with pytest.raises(ValueError, match="--frame-order dmy or mdy"):
        stretches(names)
    assert stretches(names, "mdy")[0] == names[:6]
    assert stretches(names, "dmy")[0] == names[::6]


def test_day_and_month_are_told_apart_by_the_whole_folder():
    january, february = (
        [f"{day:02}-{month:02}-2021" for day in range(1, days)] for month, days in ((1, 11), (2, 4))
    )
    assert stretches(january + february) == [january, february]


def test_a_change_of_interval_ends_a_clip():
    slow, fast = stamps("%Y%m%d%H%M", 10, 9), stamps("%Y%m%d%H%M", 5, 3, datetime(2020, 12, 31, 22, 25))
    assert stretches(slow + fast) == [slow, *([name] for name in fast)]
