"""NetCDF and Zarr, masks, and gaps in time."""

import json
import math
import shutil

import numpy as np
import pytest

from fastvp.data import DataOptions, open_video
from tests.data.layouts import write_hdf5
from tests.data.support import counts, error, every, frames_of, load

netCDF4 = pytest.importorskip("netCDF4")
KELVIN = (270 + 20 * np.random.default_rng(0).random((20, 12, 16))).astype("f4")
AS_STORED = {"scale": (0, 1)}


def netcdf(
    file, values, dims=("time", "lat", "lon"), dtype="f4", fill=None, hours=None, form="NETCDF4", **attributes
):
    with netCDF4.Dataset(file, "w", format=form) as root:
        for dim, size in zip(dims, values.shape, strict=True):
            root.createDimension(dim, size)
        if hours is not None:
            time = root.createVariable("time", "f8", ("time",) * np.ndim(hours))
            time.units = "hours since 2020-06-01"
            time[...] = hours
        variable = root.createVariable("v", dtype, dims, fill_value=fill)
        variable.setncatts(attributes)
        variable[:] = values
    return file


def without(*where):
    mask = np.zeros(KELVIN.shape, bool)
    mask[where] = True
    return np.ma.array(KELVIN, mask=mask)


def clips(path, **options):
    return load(path, channels=1, split="test", **AS_STORED | options).test


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.nc4", "wrfout_d01", "a.mp4"])
@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_unsigned_packed_values_are_read_whatever_the_suffix(tmp_path, name, form):
    netcdf(tmp_path / name, KELVIN, dtype="i2", fill=-1, form=form, _Unsigned="true", scale_factor=0.005)
    assert error(frames_of(tmp_path / name, **AS_STORED)[:, 0], KELVIN) < 0.002


def test_bytes_are_pictures_unless_packed(tmp_path):
    white = np.full(KELVIN.shape, 255)
    assert frames_of(netcdf(tmp_path / "a.nc", white, dtype="u1")).min() == 1
    with pytest.raises(ValueError, match="from 270 to 290"):
        frames_of(netcdf(tmp_path / "b.nc", KELVIN, dtype="u1", scale_factor=0.5, add_offset=200.0))


@pytest.mark.parametrize(
    "attributes", [{}, {"fill": -9.0}, {"missing_value": np.float32([-1])}, {"valid_max": 300}]
)
def test_a_frame_with_a_missing_value_is_left_out(tmp_path, attributes):
    values = without(7, 2, 2).filled(999) if "valid_max" in attributes else without(7, 2, 2)
    file = netcdf(tmp_path / "a.nc", values, **attributes)
    assert (len(clips(file)), clips(file).masked) == (11, False)
    kept = clips(file, mask_missing=True)
    assert (len(kept), kept.batch([7], fill=math.nan).isnan().nonzero().tolist()) == (16, [[0, 0, 0, 2, 2]])


def test_a_fixed_mask_is_filled_and_left_out_of_the_statistics(tmp_path):
    values = without(slice(None), slice(4), slice(4))
    file = netcdf(tmp_path / "a.nc", values)
    data = load(file, channels=1, split="train", standardise=True)
    assert data.scale == pytest.approx((values.mean(), values.std()))
    assert (len(data.train), data.train.masked) == (16, True)
    assert np.array_equal(data.train.batch([0], fill=math.nan)[0, :, 0].isnan(), values.mask[:5])
    assert not data.train[0][..., :4, :4].any()
    small = load(file, channels=1, size=(6, 8), split="train", **AS_STORED).train.batch([0], fill=math.nan)
    assert np.array_equal(small[0, 0, 0].isnan(), values.mask[0, ::2, ::2])
    assert np.nanmin(small) > 270
    first = next(iter(open_video(file, channels=1, options=data.options)))
    assert np.array_equal(first.mask[0], values.mask[0])
    last = open_video(file, channels=1, options=data.options).last(2, fill=math.nan)
    assert np.array_equal(last[:, 0].isnan(), values.mask[-2:])
    assert first.pixels.equal(data.train[0][0])


@pytest.mark.parametrize(
    ("dims", "arrange"),
    [
        (("lon", "lat", "time"), lambda x: x.T),
        (("y", "valid_time", "x"), lambda x: x.swapaxes(0, 1)),
        (("a", "b", "time"), lambda x: x.transpose(1, 2, 0)),
        (("record", "latitude", "longitude"), lambda x: x),
        (("expver", "time", "height", "rlat", "rlon"), lambda x: x[None, :, None]),
    ],
)
def test_dimensions_are_known_by_their_names(tmp_path, dims, arrange):
    file = netcdf(tmp_path / "a.nc", arrange(KELVIN), dims)
    assert np.array_equal(frames_of(file, **AS_STORED)[:, 0], KELVIN)


def test_levels_are_not_taken_for_colours_or_for_time(tmp_path):
    file = netcdf(tmp_path / "a.nc", np.stack([KELVIN] * 3, 1), ("time", "level", "lat", "lon"))
    assert frames_of(file, 3, **AS_STORED).shape == (20, 3, 12, 16)
    with pytest.raises(ValueError, match="TNHW"):
        frames_of(file, **AS_STORED)
    with pytest.raises(ValueError, match="THW"):
        frames_of(netcdf(tmp_path / "b.nc", KELVIN, ("depth", "lat", "lon")), **AS_STORED)


def test_time_orders_frames_and_its_gaps_end_clips(tmp_path):
    hours = np.r_[0:17, 8760:8763]
    for order in (np.arange(20), np.arange(20)[::-1], np.random.default_rng(0).permutation(20)):
        file = netcdf(tmp_path / "a.nc", KELVIN[order], hours=hours[order])
        assert np.array_equal(every(clips(file))[..., 0], [KELVIN[n : n + 5] for n in range(13)])
    with pytest.raises(ValueError, match="gap before frame 17"):
        frames_of(file, last=4, **AS_STORED)
    assert len(clips(netcdf(tmp_path / "b.nc", KELVIN, hours=np.r_[0:10, 9:19]))) == 12


@pytest.mark.parametrize("dims", [("lat", "lon"), ("time", "lat", "lon")])
def test_one_field_a_file_is_ordered_by_its_own_time(tmp_path, dims):
    for n, hour in enumerate(np.r_[0:7, 9:14]):
        values, hours = (KELVIN[n], hour) if len(dims) == 2 else (KELVIN[n : n + 1], [hour])
        netcdf(tmp_path / f"{(5 * n) % 12}.nc", values, dims, hours=hours)
    assert np.array_equal(every(clips(tmp_path))[..., 0], [KELVIN[n : n + 5] for n in (0, 1, 2, 7)])


def test_files_too_short_for_a_clip_are_joined_by_their_dates(tmp_path):
    for name, n, day in (("c", 0, 0), ("a", 4, 1), ("b", 8, 5)):
        netcdf(tmp_path / f"{name}.nc", KELVIN[n : n + 4], hours=24 * day + np.arange(0, 24, 6))
    assert np.array_equal(every(clips(tmp_path))[..., 0], [KELVIN[n : n + 5] for n in range(4)])


@pytest.mark.parametrize(
    ("name", "units", "times"),
    [
        ("step", "hours", np.r_[0:10, 12:22]),
        ("time", "", np.r_[20200127:20200132, 20200201:20200206, 20200301:20200311]),
    ],
)
def test_durations_and_written_dates_show_gaps_too(tmp_path, name, units, times):
    file = netcdf(tmp_path / "a.nc", KELVIN, (name, "lat", "lon"))
    with netCDF4.Dataset(file, "a") as root:
        root.createVariable(name, "i4", (name,))[:] = times
        root[name].units = units
    assert len(clips(file)) == 12


def test_a_year_in_the_name_is_not_weatherbench(tmp_path):
    for year in (2015, 2016, 2021):
        netcdf(tmp_path / f"radar_{year}.nc", KELVIN - 270 + year % 3)
    data = load(tmp_path, channels=1, value_range="0,22")
    assert (data.kind, data.scale, counts(data)) == ("arrays", None, (16, 16, 16))


def test_a_truncated_classic_file_is_not_read_as_zeros(tmp_path):
    file = netcdf(tmp_path / "a.nc", KELVIN, form="NETCDF3_CLASSIC")
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(ValueError, match="cut short"):
        frames_of(file, **AS_STORED)


def test_hdf5_with_a_fill_value_in_a_group_is_masked(tmp_path):
    file = write_hdf5(tmp_path / "a.h5", **{"grid/rain": without(slice(None), 0).filled(-9999)})
    with pytest.importorskip("h5py").File(file, "a") as root:
        root["grid/rain"].attrs["_FillValue"] = np.float32(-9999)
    assert clips(file).masked


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_is_read_like_netcdf(tmp_path, version):
    xarray, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    times = np.datetime64("2020-01-01", "ns") + np.r_[0:10, 30:40] * np.timedelta64(5, "m")
    field = xarray.Dataset({"v": (("lon", "lat", "time"), KELVIN.T)}, {"time": times})
    packing = {"v": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}}
    field.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding=packing)
    assert error(every(clips(tmp_path))[..., 0], [KELVIN[n : n + 5] for n in np.r_[0:6, 10:16]]) < 0.01
    shutil.rmtree(tmp_path / "a.zarr")
    zarr.save_array(str(tmp_path / "a.zarr"), KELVIN, zarr_format=version)
    assert np.array_equal(every(clips(tmp_path))[0, ..., 0], KELVIN[:5])


def test_zarr_never_unpickles(tmp_path):
    (tmp_path / ".zarray").write_text(json.dumps({"zarr_format": 2, "filters": [{"id": "pickle"}]}))
    with pytest.raises(ValueError, match="could run code"):
        open_video(tmp_path, channels=1, options=DataOptions())
