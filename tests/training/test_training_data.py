"""Reading each data format, and turning samples into batches."""

import gzip
import os
import pickle
from itertools import islice

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from training_cases import class_folders, stripes

from comet_graph.errors import CometError, CometWarning
from comet_graph.recipe import Feed
from comet_graph.training.data import read
from comet_graph.training.data.batches import Batches, in_order, shuffled
from comet_graph.training.data.fitting import Input, arrange, fit
from comet_graph.training.data.images import open_image
from comet_graph.training.settings import Settings

RANDOM = np.random.default_rng(0)


def fitted(samples, shape, training=False, feed=None, usual=(), free=None, **flags):
    wanted = Input("x", torch.float32, shape, free or (False,) * len(shape))
    return fit(samples, wanted, Settings("data", **flags), usual, feed, training)


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize(("place", "suffix"), [(".", ""), (".", ".gz"), ("FashionMNIST/raw", "")])
def test_idx_files(tmp_path, place, suffix):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    x, y = stripes(7)
    pack = gzip.compress if suffix else bytes
    for part, rows in (("train", slice(5)), ("t10k", slice(5, None))):
        (tmp_path / place / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(x[rows])))
        (tmp_path / place / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(y[rows])))
    data = read(tmp_path)
    assert (data.train["x"] == x[:5]).all() and (data.validation["y"] == y[5:]).all()

    file = tmp_path / place / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CometError, match=r"train-images-idx3-ubyte.*Download it again"):
        read(tmp_path)


@pytest.mark.parametrize("names", [("data_batch_1", "test_batch"), ("train", "test")], ids=["10", "100"])
@pytest.mark.parametrize("binary", [False, True])
def test_cifar(tmp_path, names, binary):
    pixels, labels = RANDOM.integers(0, 256, (4, 3072), np.uint8), [3, 1, 4, 1]
    folder, hundred = tmp_path / "cifar-10-batches", names[0] == "train"
    folder.mkdir()
    for name in names:
        if binary:
            leading = [[9, label] if hundred else [label] for label in labels]
            np.hstack([np.uint8(leading), pixels]).tofile(folder / f"{name}.bin")
        else:
            batch = {b"data": pixels, b"fine_labels" if hundred else b"labels": labels}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    data = read(tmp_path)
    assert (data.train["x"].reshape(4, -1) == pixels).all() and data.validation["y"].tolist() == labels


def test_a_cifar_pickle_can_hold_only_arrays(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": os.getcwd}))
    with pytest.raises(CometError, match=r"asks to run .*getcwd"):
        read(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("X", "Y", "X_valid", "Y_valid"),
    ],
)
def test_npz_names(tmp_path, names):
    arrays = (*stripes(6), *stripes(4))
    np.savez(tmp_path / "a.npz", **dict(zip(names, arrays, strict=True)), class_names=["a", "b", "c"], version=2)
    data = read(tmp_path / "a.npz")
    assert {name: len(array) for name, array in data.train.items()} == {"x": 6, "y": 6}
    assert (data.validation["x"] == arrays[2]).all()


def test_held_out_samples_leave_the_training_set(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(50.0), y=np.arange(50.0))
    data = read(tmp_path / "a.npz", validation_share=0.2)
    assert len(data.validation["x"]) == 10
    assert sorted([*data.train["x"], *data.validation["x"]]) == list(range(50))
    assert read(tmp_path / "a.npz", validation_share=0).validation is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(4)}, "3 samples but 4 targets"),
        ({"x": np.zeros(2), "y": ["cat", "dog"]}, "array of numbers"),
        ({"x": np.array([{}, {}])}, "can't be read"),
        ({"x": np.zeros(0), "y": np.zeros(0)}, "no samples"),
        ({"x": np.zeros((2, 3)), "y": [0, 1], "x_val": np.zeros((2, 4)), "y_val": [0, 1]}, "Store both alike"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(CometError, match=message):
        read(tmp_path / "a.npz")


def test_imagenet_layout_with_clutter(tmp_path):
    class_folders(tmp_path / "train", suffix=".JPEG")
    class_folders(tmp_path / "val", names=("cat", "eel"), each=1)
    for stray in ("README", "cat/Thumbs.db", "cat/._1.JPEG", "dog/.ipynb_checkpoints/a.png", "notes/a.txt"):
        (tmp_path / "train" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "train" / stray).write_text("not a picture")
    with pytest.warns(CometWarning, match="not classes: notes"):
        data = read(tmp_path)
    assert data.class_names == ["cat", "dog", "eel"]
    assert np.bincount(data.train["y"]).tolist() == [4, 4, 4]
    assert data.validation["y"].tolist() == [0, 2]


def test_stanford_dogs_layout(tmp_path):
    class_folders(tmp_path / "Images", names=("n01-pug", "n02-collie"), each=2)
    (tmp_path / "Annotation" / "n01-pug").mkdir(parents=True)
    lists = {"train": ["n01-pug/0.png", "n02-collie/1.png", "n02-collie/3.png"], "test": ["n01-pug/2.png"]}
    for part, files in lists.items():
        scipy.io.savemat(tmp_path / f"{part}_list.mat", {"file_list": np.array(files, object)[:, None]})
    data = read(tmp_path)
    assert data.train["y"].tolist() == [0, 1, 1]
    assert [os.path.basename(file) for file in data.validation["x"]] == ["2.png"]


def test_every_damaged_image_is_named(tmp_path):
    class_folders(tmp_path, suffix=".jpg")
    (tmp_path / "cat" / "0.jpg").write_bytes((tmp_path / "cat" / "0.jpg").read_bytes()[:-60])
    (tmp_path / "dog" / "1.jpg").write_text("<html>Not found</html>")
    with pytest.raises(CometError, match=r"(?s)0\.jpg.*1\.jpg"):
        read(tmp_path)


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")])
def test_image_modes(tmp_path, mode, suffix):
    Image.new("RGB", (5, 4), (102, 102, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    for channels in (1, 3):
        picture = open_image(tmp_path / f"a.{suffix}", channels)
        assert picture.shape == (4, 5, channels) and np.abs(picture - 102.0).max() <= 2


def test_sixteen_bits_are_scaled_and_photographs_turned_upright(tmp_path):
    Image.fromarray(np.full((4, 5), 257 * 102, np.uint16)).save(tmp_path / "deep.png")
    assert (open_image(tmp_path / "deep.png") == 102).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (5, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_image(tmp_path / "turned.jpg").shape == (5, 4, 3)


def loaded(folder, pictures, suffix="tif"):
    """The pictures as a network gets them, on a scale of 0 to 1."""
    files = np.array([str(folder / f"{number}.{suffix}") for number in range(len(pictures))])
    for file, picture in zip(files, pictures, strict=True):
        Image.fromarray(picture).save(file)
    return fitted(files, (1, *pictures[0].shape[:2]), mean=(0,), std=(1,))(files, None)[0][:, 0].numpy()


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        (np.float32, 0, 1),
        (np.float32, 0, 255),
        (np.float32, -1e-9, 3e-9),
        (np.float32, 250, 320),
        (np.int32, 0, 255),
        (np.int32, -1000, 3000),
        (np.int32, 0, 2**30),
        (np.uint16, 0, 4095),
        (np.uint16, 0, 65535),
    ],
)
def test_deep_images_share_one_range_and_keep_their_differences(tmp_path, dtype, black, white):
    levels = np.linspace(0, 1, 3 * 64).reshape(3, 8, 8)
    np.testing.assert_allclose(loaded(tmp_path, (black + levels * (white - black)).astype(dtype)), levels, atol=0.01)


def test_nan_in_an_image_is_refused_and_blank_images_are_mentioned(tmp_path):
    for missing in (np.nan, -3.4e38):
        with pytest.raises(CometError, match=r"0\.tif holds NaN"):
            loaded(tmp_path, np.full((2, 4, 4), missing, np.float32))
    with pytest.warns(CometWarning, match="is blank"):
        loaded(tmp_path, np.zeros((2, 4, 4), np.uint8))


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette"])
def test_drawings_on_a_transparent_ground_show(tmp_path, ink, kind):
    drawn = np.eye(6, dtype=np.uint8)
    if kind == "palette":
        image = Image.fromarray(drawn).convert("P")
        image.putpalette([ink] * 6)
        image.save(tmp_path / "a.png", transparency=0)
    else:
        Image.fromarray(np.dstack([np.full_like(drawn, ink)] * (len(kind) - 1) + [255 * drawn])).save(
            tmp_path / "a.png"
        )
    for channels in (1, 3):
        assert (open_image(tmp_path / "a.png", channels) == np.where(drawn, ink, 255 - ink)[..., None]).all()


@pytest.mark.parametrize(
    ("folders", "classes", "validated"),
    [
        ("bus car train", "bus car train", False),
        ("Train test tram", "Train test tram", False),
        ("images text text/scans", "images text", False),
        ("bus train train train/steam", "bus train", False),
        ("bus/red freight_train/old", "bus freight_train", False),
        ("train/bus train/train test/bus test/train extra", "bus train", True),
        ("Training_Set/a Training_Set/b Test_Set/a", "a b", True),
        ("seg_train/a seg_train/b seg_test/b seg_pred", "a b", True),
    ],
)
def test_classes_are_told_from_parts(tmp_path, folders, classes, validated):
    for number, name in enumerate(folders.split()):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name / f"{number}.png")
    data = read(tmp_path, validation_share=0)
    assert (data.class_names, data.validation is not None) == (classes.split(), validated)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test1", "no training images sorted into classes"),
        ("bus/red train/steam", "could be the training part, or a class"),
        ("train/images train/masks", "taken for two classes"),
    ],
)
def test_folders_that_could_be_misread_are_refused(tmp_path, folders, message):
    with pytest.raises(CometError, match=message):
        read(class_folders(tmp_path, folders.split(), each=1))


def test_validation_images_match_torchvision(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(RANDOM.integers(0, 256, (90, 130, 3), np.uint8)).save(tmp_path / name / "1.png")
    steps = [v2.ToImage(), v2.Resize(80), v2.CenterCrop(70), v2.ToDtype(torch.float32, scale=True)]
    theirs = ImageFolder(tmp_path, v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]))
    data = read(tmp_path, validation_share=0)
    ours, _ = fitted(data.train["x"], (3, 70, 70), usual=data.augment)(data.train["x"], None)
    torch.testing.assert_close(ours, torch.stack([picture for picture, _ in theirs]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stored", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("taken", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_channels_go_where_the_network_has_them(stored, taken):
    x = RANDOM.random((2, 3, 6, 8), np.float32)
    batch, _ = fitted(x.transpose(stored), x.transpose(taken).shape[1:])(x.transpose(stored), None)
    assert (batch.numpy() == x.transpose(taken)).all()


def test_arrays_are_resized_only_when_asked():
    x, _ = stripes(4)
    with pytest.raises(CometError, match=r"\(1, 16, 16\).*\(3, 32, 32\).*--resize"):
        fitted(x, (3, 32, 32))
    assert fitted(x, (3, 32, 32), resize=True)(x, None)[0].shape == (4, 3, 32, 32)
    assert fitted(x, (1, 32, 32), free=(False, True, True))(x, None)[0].shape == (4, 1, 16, 16)


def test_other_arrays_gain_a_channel_or_are_flattened():
    assert arrange(np.zeros((2, 4, 4, 4)), Input("x", torch.float32, (1, 4, 4, 4), (False,) * 4)).shape[1] == 1
    assert arrange(np.zeros((2, 4, 4)), Input("x", torch.float32, (16,), (False,))).shape == (2, 16)


def test_caffe_transform(tmp_path):
    x = RANDOM.integers(0, 256, (2, 6, 6, 3), np.uint8)
    for number, picture in enumerate(x):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    files = np.array([str(tmp_path / f"{number}.png") for number in range(2)])
    feed = Feed(scale=0.5, mean_values=[10, 20, 30], crop_size=4, resize=[6, 6])
    batch, _ = fitted(files, (3, 4, 4), feed=feed)(files, None)
    expected = (x[:, 1:5, 1:5, ::-1] - np.float32([10, 20, 30])) * 0.5
    assert (batch.numpy() == expected.transpose(0, 3, 1, 2)).all()


@pytest.mark.parametrize("margin", range(8))
def test_caffes_centre_crop_rounds_down(margin):
    x = RANDOM.integers(0, 256, (2, 1, 4 + margin, 11 - margin), np.uint8)
    batch, targets = fitted(x, (1, 4, 4), feed=Feed(crop_size=4))(x, torch.tensor(x[:, 0]).long())
    expected = x[..., margin // 2 :, (7 - margin) // 2 :][..., :4, :4]
    assert (batch.numpy() == expected).all() and (targets.numpy() == expected[:, 0]).all()


def test_caffes_resize_does_not_antialias():
    """At a third of the size, OpenCV's bilinear resize lands on the middle pixel of each three."""
    x = RANDOM.integers(0, 256, (2, 3, 12, 12), np.uint8)
    batch, _ = fitted(x, (3, 4, 4), feed=Feed(resize=[4, 4]))(x, None)
    assert (batch.numpy() == x[..., 1::3, 1::3]).all()


def test_caffe_mirrors_in_the_test_phase_too():
    x = np.tile(np.arange(4, dtype=np.uint8), (40, 1, 4, 1))
    batches = Batches({"x": x}, {"x": fitted(x, (1, 4, 4), training=False, feed=Feed(mirror=True))})
    corners = [batches.make(*request)["x"][0, 0, 0, 0].item() for request in in_order(40, 1)]
    assert 10 < corners.count(3) < 30 and corners.count(0) + corners.count(3) == 40


def test_a_mean_file_of_the_wrong_size(tmp_path, monkeypatch):
    (tmp_path / "mean").touch()
    monkeypatch.setattr("comet_graph.importers.caffe.read_mean", lambda file: np.full((3, 8, 8), 7.0))
    feed = Feed(mean_file=str(tmp_path / "mean"))
    for shape in ((3, 6, 6), (1, 8, 8)):
        with pytest.raises(CometError, match=r"mean_file .* has shape \(3, 8, 8\).*--mean"):
            fitted(np.zeros((2, *shape), np.uint8), shape, feed=feed)
    with pytest.warns(CometWarning, match="only its channels' means"):
        assert fitted(np.zeros((2, 3, 8, 8), np.uint8), (3, 6, 6), feed=feed, resize=True).mean == (7, 7, 7)


def test_masks_follow_their_pictures():
    x = RANDOM.integers(0, 5, (8, 16, 16), np.uint8)
    transform = fitted(x, (1, 16, 16), True, augment=("shift", "flip"), mean=(0,), std=(1 / 255,))
    batch = Batches({"x": x, "y": x.astype(np.int32)}, {"x": transform}).make(np.arange(8))
    assert (batch["x"][:, 0].round() == batch["y"]).all() and (batch["y"].numpy() != x).any()


def test_augmentation_depends_only_on_its_seed():
    x, y = stripes(8)
    batches = Batches({"x": x, "y": y}, {"x": fitted(x, (1, 16, 16), True, augment=("crop", "flip"))})
    before = torch.get_rng_state()
    first, again, other = (batches.make(np.arange(8), seed)["x"] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other) and torch.get_rng_state().equal(before)


def test_ranks_share_out_each_epoch_and_resume_anywhere():
    def rows(first, rank, count):
        return [batch.tolist() for batch, _ in islice(shuffled(26, 4, 0, first, rank, 2), count)]

    assert len(set(np.ravel(rows(0, 0, 3) + rows(0, 1, 3)))) == 24
    assert rows(0, 0, 3) != rows(3, 0, 3)
    assert rows(4, 1, 4) == rows(0, 1, 8)[4:]
    assert sorted(row for rank in range(3) for batch, _ in in_order(26, 4, rank, 3) for row in batch) == [*range(26)]
