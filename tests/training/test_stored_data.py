"""LMDB, HDF5, NetCDF-4 and .npy files: what is read, that it is read lazily, and what is refused."""

import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from stored_cases import datum, write_arrays, write_hdf5, write_lmdb, write_records
from training_cases import assert_same_weights, class_folders, network, records, saved, stripes

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data import hdf5, read, stored
from comet_graph.training.data.images import open_image
from comet_graph.training.data.named import Choice

pytestmark = pytest.mark.usefixtures("no_curves")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 256, (100, 3, 5, 4), np.uint8), RANDOM.integers(-1, 300, 100)
FLOATS = RANDOM.normal(size=X.shape).astype(np.float32)


def whole(path, **choice):
    return read(Path(path), validation_share=0, choice=Choice(**choice))


WRITERS = {
    "lmdb": lambda folder, x, y: write_lmdb(folder / "db", x, y),
    "lmdb file": lambda folder, x, y: write_lmdb(folder / "db", x, y) / "data.mdb",
    "hdf5": lambda folder, x, y: write_hdf5(folder / "no_suffix", {"data": x, "label": y}, compression="gzip"),
    "npy": lambda folder, x, y: write_arrays(folder, {"a_X.npy": x, "a_y.npy": y}) / "a_X.npy",
    "fortran, big-endian": lambda folder, x, y: write_arrays(
        folder, {"x.npy": np.asfortranarray(x, x.dtype.newbyteorder(">")), "y.npy": y.astype(">i4")}
    ),
    "shards": lambda folder, x, y: write_arrays(
        folder, {f"part-{at:03}.h5": {"x": x[at : at + 37], "y": y[at : at + 37]} for at in range(0, len(x), 37)}
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("x", [X, FLOATS], ids=["bytes", "floats"])
def test_any_rows_come_back_in_any_order_and_in_another_process(tmp_path, kind, x):
    split = pickle.loads(pickle.dumps(whole(WRITERS[kind](tmp_path, x, Y)).train))
    assert isinstance(split["x"], stored.Stored) and split["x"].shape == x.shape
    for rows in (RANDOM.integers(0, 100, 40), np.array([99]), np.array([64, 31, 32, 0]), slice(3, 90, 7), slice(None)):
        np.testing.assert_array_equal(split["x"][rows], x[rows], strict=True)
        np.testing.assert_array_equal(split["y"][rows], Y[rows])


def test_encoded_records(tmp_path):
    data = whole(write_lmdb(tmp_path / "db", X, Y, encoded=True))
    assert (np.stack([open_image(file) for file in data.train["x"][:]]) == X[:, ::-1].transpose(0, 2, 3, 1)).all()


def test_each_format_trains_to_the_same_weights_with_or_without_workers(cli):
    x, y = stripes(48)
    np.savez("a.npz", x=x, y=y)
    flags = ("--steps", 3, "--batch", 8, "--no-compression", "--augment", "flip")
    cli("train", network(), "--data", "a.npz", "-o", "memory", *flags)
    for kind, workers in (("lmdb", 2), ("hdf5", 1), ("npy", 0), ("shards", 0)):
        cli(
            "train",
            "net.onnx",
            "--data",
            WRITERS[kind](Path(kind), x, y),
            "-o",
            f"{kind} run",
            "--workers",
            workers,
            *flags,
        )
        assert_same_weights("memory", f"{kind} run")


A, B = (X[:6], Y[:6]), (X[6:10], Y[6:10])


def keyed(*keys):
    return dict(zip(keys, (*A, *B)[: len(keys)], strict=True))


def pair(arrays):
    return dict(zip("xy", arrays, strict=True))


@pytest.mark.parametrize(
    "files",
    [
        {"a.npz": keyed("x", "y", "X_Test", "Y_Test")},
        {"a.npz": keyed("trainX", "trainY", "testX", "testY")},
        {"a.npz": keyed("Training Images", "Training Labels", "Validation-Images", "Validation-Labels")},
        {"a.npz": keyed("xtrain", "ytrain", "XVAL", "YVAL") | {"valid_range": [0, 1], "x": X, "y": Y}},
        {"a.h5": keyed("train_set_x", "train_set_y", "test_set_x", "test_set_y")},
        {"a.h5": keyed("Train/images", "Train/labels", "Test/images", "Test/labels")},
        {"a.nc": keyed("run/data/train", "run/label/train", "run/data/val", "run/label/val")},
        keyed("X_train.npy", "y_train.npy", "X_Test.npy", "y_Test.npy") | {"classes.npy": np.array([{}])},
        keyed("k-train-imgs.npy", "k-train-labels.npy", "k-t10k-imgs.npy", "k-t10k-labels.npy"),
        keyed("train/x.npy", "train/y.npy", "val/x.npy", "val/y.npy"),
        {"Train.npz": pair(A), "Test.npz": pair(B), "all.npz": pair((X, Y))},
        {"train/1.h5": pair((X[:2], Y[:2])), "train/2.h5": pair((X[2:6], Y[2:6])), "valid/1.h5": pair(B)},
        {f"set_{part}_{name}.h5": {name: x} for part, s in (("train", A), ("valid", B)) for name, x in pair(s).items()},
    ],
    ids=lambda files: " ".join(
        [*files, *(key for file in files.values() if isinstance(file, dict) for key in file)][:2]
    ),
)
@pytest.mark.filterwarnings("error")
def test_names_of_parts_and_roles(tmp_path, files):
    data = whole(write_arrays(tmp_path, files))
    for split, (x, y) in ((data.train, A), (data.validation, B)):
        assert np.array_equal(split["x"][:], x) and np.array_equal(split["y"][:], y)


def test_one_training_file_brings_the_labelled_test_file_beside_it(tmp_path):
    folder = write_arrays(tmp_path, keyed("x_train.npy", "y_train.npy", "X_Test.npy", "y_test.npy"))
    data = whole(folder / "x_train.npy")
    assert np.array_equal(data.train["x"][:], A[0])
    assert np.array_equal(data.validation["x"][:], B[0]) and np.array_equal(data.validation["y"][:], B[1])
    (folder / "y_test.npy").unlink()
    assert whole(folder / "x_train.npy").validation is None


def test_plots_beside_the_arrays_are_no_class(tmp_path):
    class_folders(tmp_path, names=["plots"])
    assert len(whole(write_arrays(tmp_path, keyed("x.npy", "y.npy"))).train["x"]) == 6


def test_unused_samples_are_mentioned(tmp_path):
    with pytest.warns(CometWarning, match="'x_holdout' in .* is not used"):
        whole(write_arrays(tmp_path, {"a.npz": keyed("x", "y", "x_holdout", "y_holdout")}))
    with pytest.warns(CometWarning, match=r"train_old\.h5 beside it is not"):
        assert len(whole(write_arrays(tmp_path, {"train.h5": pair(A), "train_old.h5": pair(B)})).train["x"]) == 6


def test_two_databases_and_a_list_of_files(tmp_path):
    write_lmdb(tmp_path / "mnist_train_lmdb", *A), write_lmdb(tmp_path / "mnist_test_lmdb", *B)
    assert (whole(tmp_path).validation["x"][:] == B[0]).all()
    write_arrays(tmp_path, {"h 5/west.h5": pair(B), "h 5/east.h5": pair(A)})
    (tmp_path / "h 5/list.txt").write_bytes(b"\xef\xbb\xbfh 5\\east.h5\r\n\r\n  west.h5 ")
    assert (whole(tmp_path / "h 5/list.txt").train["x"][:] == X[:10]).all()


@pytest.fixture
def climate(tmp_path):
    """As NetCDF lays a file out: dimensions are scales, and values are packed or missing."""
    packed = np.arange(4 * 2 * 3, dtype=np.int16).reshape(4, 2, 3)
    packed[2, 1, 1] = -32767
    arrays = {"t2m": packed, "wind": np.ones((4, 5, 2, 3)), "rain": np.float32([1, 2, 1e20, 4])}
    with h5py.File(write_hdf5(tmp_path / "a.nc", arrays | {"y": np.arange(2.0), "x": np.arange(3.0)}), "a") as file:
        file["x"].make_scale(), file["y"].make_scale()
        file["t2m"].attrs.update(scale_factor=[0.5], add_offset=[270.0], _FillValue=np.int16([-32767]))
        file["rain"].attrs["missing_value"] = np.float32([1e20])
    return tmp_path / "a.nc"


def test_netcdf_variables_become_channels(climate):
    split = whole(climate, samples=["T2M", "wind"], targets=["rain"], fill_missing=-1, ignore_label=-9).train
    expected = np.arange(24.0).reshape(4, 1, 2, 3) / 2 + 270
    expected[2, 0, 1, 1] = -1
    assert (split["x"][:] == np.concatenate([expected, np.ones((4, 5, 2, 3))], 1)).all()
    assert split["y"][:].tolist() == [1, 2, -9, 4]


def test_netcdf_axes_are_no_samples_and_missing_values_are_named(cli, climate):
    printed = cli("train", network(), "--data", climate, code=1)
    assert "t2m (3, 2, 3)" in printed and "--samples" in printed
    assert "one of: rain (4,), t2m" in cli("train", "net.onnx", "--data", climate, "--samples", "t3m", code=1)
    assert "same grid" in cli("train", "net.onnx", "--data", climate, "--samples", "t2m,rain", code=1)
    with pytest.raises(CometError, match=r"Sample 2 of 't2m' in .*a\.nc has missing.*--fill-missing"):
        whole(climate, samples=["t2m"]).train["x"][1:]


def test_the_columns_of_a_table_are_arrays(tmp_path):
    table = np.zeros(100, [("image", "u1", X.shape[1:]), ("energy", "f4"), ("note", "S3")])
    table["image"], table["energy"] = X, Y
    split = whole(write_hdf5(tmp_path / "a.h5", {"events": table}), targets=["energy"]).train
    assert (split["x"][np.array([7, 2])] == X[[7, 2]]).all() and (split["y"][:] == Y).all()


@pytest.mark.parametrize("kind", ["lmdb file", "hdf5", "npy"])
@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.999])
def test_a_file_that_is_cut_short_is_named_before_or_during_a_run(tmp_path, kind, share):
    file = WRITERS[kind](tmp_path, FLOATS, Y)
    samples = whole(file).train["x"]
    os.truncate(file, int(file.stat().st_size * share))
    for reading in (lambda: whole(file), lambda: samples[:]):
        with pytest.raises(CometError, match=file.name):
            reading()


def test_a_long_database_and_one_whose_copy_stopped_midway(tmp_path):
    labels = np.arange(4097)
    file = write_lmdb(tmp_path / "db", np.zeros((len(labels), 1, 2, 2), np.uint8), labels) / "data.mdb"
    assert (whole(file).train["y"][::-31] == labels[::-31]).all()
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(CometError, match="only partly copied"):
        whole(file)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "has no records"),
        ([datum(X[0], 0), datum(X[0, :, 1:], 0)], r"'00000001_name'.* uint8 \(3, 4, 4\), and the first.*\(3, 5, 4\)"),
        ([datum(X[0], 0), datum(X[0], 0, encoded=True)], "is an encoded image"),
        ([datum(X[0], 0), datum(X[0], 0)[:-1]], "'00000001_name'.* not a Caffe Datum"),
        ([pickle.dumps([1, 2])], "not a Caffe Datum"),
        ([datum(X[0], 0) + b"\x10\xff\xff\xff\x7f"], "holds 60 bytes"),
    ],
)
def test_bad_records(tmp_path, records, message):
    with pytest.raises(CometError, match=message):
        whole(write_records(tmp_path / "db", records))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.h5": {"data": X, "label": Y[1:]}}, "100 samples but 99 targets"),
        ({"x.npy": X, "y.npy": Y[1:]}, r"x\.npy and .*y\.npy don't match"),
        ({"1.h5": pair((X[:5], Y[:6])), "2.h5": pair((X[:6], Y[:5]))}, r"1\.h5 don't match"),
        ({"1.h5": pair(A), "2.h5": pair((X[:, :2], Y))}, r"2\.h5 is uint8 \(2, 5, 4\).*Store all alike"),
        ({"1.h5": pair(A), "2.h5": pair((FLOATS, Y))}, r"2\.h5 is float32"),
        ({"cats.h5": pair(A), "dogs.h5": pair(B)}, "may be different data"),
        ({"a.h5": keyed("a/x", "a/y", "b/x", "b/y")}, "both 'a/x' and 'b/x'"),
        ({"a.h5": {"x": X[:2], "y": [b"cat", b"dog"]}}, "array of numbers"),
        ({"a.h5": keyed("x", "y", "x_test")}, "the validation data doesn't"),
        ({"x.npy": np.array([{}])}, "not an .npy array of numbers"),
    ],
)
def test_mismatched_files(tmp_path, files, message):
    with pytest.raises(CometError, match=message):
        whole(write_arrays(tmp_path, files))


def virtual(file):
    layout = h5py.VirtualLayout((4, 2), "f")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4, 2))
    file.create_virtual_dataset("x", layout)


def one_row_of(shape):
    return lambda file: file.create_dataset("x", shape, "f", chunks=(1,) * len(shape)).__setitem__((0,) * len(shape), 1)


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda file: file.create_dataset("x", (4, 2), "f"), "nothing was written"),
        (lambda file: file.__setitem__("x", h5py.ExternalLink("gone.h5", "x")), "link to something that is missing"),
        (virtual, r"gone\.h5, which is missing"),
        (one_row_of((2**40, 2)), "the limit is 268,435,456"),
        (one_row_of((2, 2**20, 2**20)), "the limit for one sample"),
        (lambda file: [file.create_group(str(n)) for n in range(21)], "more than 20 arrays"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*chunks")
def test_hdf5_data_that_is_absent_or_past_a_limit(tmp_path, monkeypatch, fill, message):
    monkeypatch.setattr(hdf5, "MAX_ENTRIES", 20)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        fill(file)
    with pytest.raises(CometError, match=message):
        whole(tmp_path / "a.h5")


def test_formats_that_need_converting(tmp_path):
    (tmp_path / "CURRENT").write_text("MANIFEST-000002\n")
    (tmp_path / "a.nc").write_bytes(b"CDF\x01" + bytes(28))
    for path, message in ((tmp_path, "LevelDB.*--backend=lmdb"), (tmp_path / "a.nc", "nccopy")):
        with pytest.raises(CometError, match=message):
            whole(path)


def test_a_wrong_label_in_large_data_is_met_on_the_way_and_costs_nothing(cli, monkeypatch):
    monkeypatch.setattr(stored, "SURVEY_BYTES", 24)
    x, y = stripes(48)
    y[10] = 7
    write_hdf5("a.h5", {"x": x, "y": y})
    words = ("train", network(), "--data", "a.h5", "--batch", 4, "--val-share", 0, "--epochs", 1, "--no-compression")
    assert "--ignore-label=7" in cli(*words, "-o", "run", code=1) and 0 < saved("run").step < 12
    cli(*words, "-o", "run", "--resume", "--ignore-label=7")
    assert records("run", "train")[-1]["step"] == 12
