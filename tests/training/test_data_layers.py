"""With no --data, a Caffe net is fed from its data layers, as Caffe would feed it."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from stored_cases import write_hdf5, write_lmdb
from training_cases import records, saved, stripes

from comet_graph import recipe
from comet_graph.training.loop import Trainer

pytestmark = pytest.mark.usefixtures("no_curves")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 256, (8, 3, 6, 6), np.uint8), np.arange(8) % 3
TRANSFORM = "transform_param { scale: 0.5 crop_size: 4 mean_value: [10, 20, 30] }"
EXPECTED = (X[:, :, 1:5, 1:5] - np.float32([10, 20, 30])[:, None, None]) / 2


def layer(kind, tops, bottoms="", fields=""):
    wiring = [f'top: "{top}"' for top in tops.split()] + [f'bottom: "{bottom}"' for bottom in bottoms.split()]
    return f'layer {{ name: "{tops.split()[0]}" type: "{kind}" {" ".join(wiring)} {fields} }}\n'


def source(kind, path, tops="data label", fields="", settings="", phase=None):
    group = {"Data": "data_param", "HDF5Data": "hdf5_data_param", "ImageData": "image_data_param"}[kind]
    settings = settings or ("backend: LMDB" if kind == "Data" else "")
    fields += f" include {{ phase: {phase} }}" if phase else ""
    return layer(kind, tops, fields=f'{group} {{ source: "{path}" batch_size: 4 {settings} }} {fields}')


def linear(top="fc", bottom="data", outputs=3):
    settings = f'inner_product_param {{ num_output: {outputs} weight_filler {{ type: "gaussian" std: 0.001 }} }}'
    return layer("InnerProduct", top, bottom, settings)


CLASSIFIER = linear() + layer("SoftmaxWithLoss", "loss", "fc label")


def write_net(text, file="net.prototxt"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)
    return file


@pytest.fixture
def fed(cli, monkeypatch):
    """Takes a step, and returns all of the validation data as the network gets it."""
    jobs, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, stop: (jobs.append(self.job), train(self, stop))[1])

    def run(net, *flags):
        cli("train", net, "--steps", 1, "--lr", 1e-6, "--no-compression", "-o", f"run{len(jobs)}", *flags)
        batches = jobs[-1].validation
        return {name: x.numpy() for name, x in batches.make(np.arange(len(batches))).items()}

    return run


def write_images(folder, pictures):
    Path(folder).mkdir(parents=True)
    for number, picture in enumerate(pictures):
        Image.fromarray(np.squeeze(picture[::-1].transpose(1, 2, 0))).save(f"{folder}/a {number}.png")
    return "".join(f"a {number}.png {number % 3}\r\n" for number in range(len(pictures)))


@pytest.mark.parametrize("kind", ["bytes", "floats", "encoded", "list"])
def test_pictures_arrive_in_bgr_less_their_mean_cropped_and_scaled(fed, kind):
    if kind == "list":
        Path("list.txt").write_text(write_images("pictures", X))
        data = source("ImageData", "list.txt", fields=TRANSFORM, settings='root_folder: "pictures/"')
    else:
        write_lmdb("db", X.astype(np.float32) if kind == "floats" else X, Y, encoded=kind == "encoded")
        data = source("Data", "db", fields=TRANSFORM)
    batch = fed(write_net(data + CLASSIFIER))
    assert np.array_equal(batch["data"], EXPECTED) and (batch["y"] == Y).all()


def test_images_are_cropped_at_their_own_size_and_one_too_small_is_named(cli, fed):
    Path("list.txt").write_text(write_images("p", [*X[:7], np.pad(X[7], ((0, 0), (3, 3), (1, 1)))]))
    net = write_net(source("ImageData", "list.txt", fields=TRANSFORM, settings='root_folder: "p"') + CLASSIFIER)
    assert np.array_equal(fed(net)["data"], EXPECTED)
    Image.new("RGB", (3, 9)).save("p/a 5.png")
    assert "a 5.png has 9 × 3 pixels" in cli("train", net, "--epochs", 1, code=1)
    Path("p/a 5.png").unlink()
    assert "a 5.png" in cli("train", net, "-o", "other", code=1)
    Path("list.txt").write_text("a 0.png 1\na 1.png,2\n")
    assert "list.txt, line 2" in cli("train", net, "-o", "other", code=1)


def test_hdf5_tops_are_found_by_name_in_every_listed_file(cli, fed):
    arrays = {"signal": RANDOM.normal(size=(8, 2, 7)), "side": RANDOM.normal(size=(8, 3)), "kind": Y[:, None] * 1.0}
    arrays["energy"] = RANDOM.normal(size=(8, 2, 1, 1))
    for name, rows in (("one", slice(5)), ("two", slice(5, 8))):
        write_hdf5(f"job/{name}.h5", {key: array[rows] for key, array in arrays.items()})
    Path("job/list.txt").write_text("job/one.h5\njob/two.h5\n")
    text = (
        source("HDF5Data", "job/list.txt", "kind signal side energy") + linear("a", "signal") + linear("b", "side", 2)
    )
    text += layer("SoftmaxWithLoss", "loss", "a kind") + layer("EuclideanLoss", "error", "b energy")
    batch = fed(write_net(text))
    for name, array in arrays.items():
        np.testing.assert_allclose(batch["y" if name == "kind" else name], array, rtol=1e-6)
    assert len(fed("net.prototxt", "--val-share", 0.25)["signal"]) == 2
    assert fed("net.prototxt", "--data", "job/list.txt")["signal"].shape[0] == 1
    write_hdf5("job/two.h5", {"signal": X})
    assert "two.h5 has no array for the net's top 'side'" in cli("train", "net.prototxt", code=1)


@pytest.mark.parametrize("encoded", [False, True])
def test_label_maps_may_have_a_layer_of_their_own_and_it_may_come_first(cli, fed, encoded):
    maps = X[:, :1] % 3
    write_lmdb("pictures", X, Y * 0), write_lmdb("maps", 2 * maps, Y * 0, encoded)
    text = source("Data", "maps", "label", "transform_param { scale: 0.5 crop_size: 4 }")
    text += source("Data", "pictures", fields=TRANSFORM, tops="data")
    text += layer("Convolution", "fc", "data", "convolution_param { num_output: 3 kernel_size: 1 }")
    batch = fed(write_net(text + layer("SoftmaxWithLoss", "loss", "fc label")))
    assert np.array_equal(batch["data"], EXPECTED) and np.array_equal(batch["y"], maps[:, :, 1:5, 1:5])
    shutil.rmtree("maps"), write_lmdb("maps", maps[1:], Y[1:])
    assert "pictures has 8 samples, and maps has 7" in cli("train", "net.prototxt", code=1)


def test_each_of_two_inputs_gets_its_own_layers_transform(fed):
    write_lmdb("left", X, Y % 2), write_lmdb("right", X[:, :1], Y)
    text = source("Data", "left", fields=TRANSFORM) + source("Data", "right", "other", "transform_param { scale: 2 }")
    text += linear() + linear("twin", "other") + layer("ContrastiveLoss", "loss", "fc twin label")
    batch = fed(write_net(text))
    assert np.array_equal(batch["data"], EXPECTED) and np.array_equal(batch["other"], X[:, :1] * 2.0)


def test_labels_that_go_through_layers(fed):
    write_lmdb("db", X, Y)
    text = source("Data", "db") + linear(outputs=1) + layer("Power", "scaled", "label", "power_param { scale: 2 }")
    assert (fed(write_net(text + layer("EuclideanLoss", "loss", "fc scaled")))["label"] == Y).all()


def phases(train, test, **keywords):
    scale = "transform_param { scale: 0.004 }"
    layers = (
        source("Data", *pair[:1], fields=scale, phase=pair[1], **keywords)
        for pair in ((train, "TRAIN"), (test, "TEST"))
    )
    return "".join(layers) + CLASSIFIER


def test_a_solver_trains_its_net_from_any_folder_and_resumes_from_another(cli):
    write_lmdb("caffe/examples/train_lmdb", *stripes(24)), write_lmdb("caffe/examples/test_lmdb", *stripes(9, seed=1))
    write_net(phases("examples/train_lmdb", "examples/test_lmdb"), "caffe/examples/net.prototxt")
    solver = write_net('net: "examples/net.prototxt" base_lr: 0.1 max_iter: 12', "caffe/examples/solver.prototxt")
    assert "Training on 24 samples, validating on 9" in cli("train", solver, "-o", "run")
    assert records("run", "validation")[-1]["accuracy"] == 1
    with contextlib.chdir("run"):
        cli("train", "solver.prototxt", "-o", ".", "--resume", "--steps", 13)
    assert saved("run").step == 13
    assert "validating on 9" in cli("train", "run/model", "-o", "from a folder", "--steps", 1)

    write_lmdb("examples/train_lmdb", *stripes(6))  # as in Caffe, the current folder comes first
    assert "Training on 6 samples" in cli("train", solver, "-o", "here", "--steps", 1)


def test_missing_sources_and_leveldb_are_named(cli):
    net = write_net(phases("a/train_db", "a/test_db"))
    assert "a/train_db, which is missing" in cli("train", net, code=1)
    write_lmdb("a/train_db", X, Y % 2)
    printed = cli("train", net, code=1)
    assert "a/test_db, which is missing" in printed and "--val-data" in printed
    assert "--classes 2" in cli("train", net, "--val-data", write_lmdb("other", X, Y % 2), "--steps", 1)  # a warning

    Path("a/test_db").mkdir()
    write_net(phases("a/train_db", "a/test_db", settings="backend: LEVELDB"))
    assert "test_db with the backend LEVELDB" in (printed := cli("train", net, "-o", "b", code=1)) and "lmdb" in printed
    assert "with --data" in cli("train", "fashion_resnet", code=1)


@pytest.mark.parametrize(("version", "sources"), [(1, (None, None)), (2, ("train_lmdb", "test_lmdb"))])
def test_stored_recipes_open(version, sources):
    stored = recipe.from_json((Path(__file__).parents[1] / f"data/caffe-training/recipe-{version}.json").read_text())
    assert (stored.train.source, stored.test.source) == sources and stored.train.crop_size == 8
