"""Files as people really save them, files that are broken, and random damage."""

import contextlib
import random
import re
import warnings

import numpy as np
import onnx_ir as ir
import pytest
import torch
from caffe_helpers import DATA, caffemodel, layer, linear, read_text, recorded_nets, run, source, write

from comet_graph.errors import CometError
from comet_graph.importers import caffe
from comet_graph.importers.caffe import conversion, prototxt

NET = (DATA / "caffe-training" / "net.prototxt").read_text()
SOLVER = (DATA / "caffe-training" / "solver.prototxt").read_text()
IMAGE = source([1, 4, 8, 8])
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"

SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: ("# 卷积层\n" + text).encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "single quotes": lambda text: text.replace('"', "'").encode(),
    "gbk comments": lambda text: text.replace("\n", " # 卷积层 {\n").encode("gbk"),
    "shift-jis comments": lambda text: text.replace("\n", " # 表\n").encode("shift-jis"),
    "latin-1 comments": lambda text: text.replace("\n", " # l'entrée\x85 é\n").encode("latin-1"),
    "one line": lambda text: " ".join(text.splitlines()[1:]).encode(),
    "angle brackets": lambda text: text.replace(" {", ": <").replace("}", ">").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0").encode(),
}


def converted(folder, net, solver):
    torch.manual_seed(0)
    solver = write(folder, solver, "solver.prototxt")
    return ir.to_proto(read_text(folder, net, solver=solver, input_shapes={"data": (1, 1, 8, 8)}))


@pytest.mark.parametrize("way", SAVED)
def test_files_saved_another_way_read_the_same(way, tmp_path):
    assert converted(tmp_path, SAVED[way](NET), SAVED[way](SOLVER)) == converted(tmp_path, NET, SOLVER)


def conv(settings, bottom="data"):
    return layer("Convolution", "c", bottom, f"convolution_param {{ {settings} }}")


def pool(settings):
    return layer("Pooling", "p", fields=f"pooling_param {{ {settings} }}")


BROKEN = [
    (b"", "is empty"),
    (b"# nothing\n", "has no layers"),
    (LFS, "git lfs pull"),
    (b"\n<!DOCTYPE html><html>", "web page"),
    (caffemodel({"fc": [np.zeros(300, np.float32)]}), "--weights"),
    (NET[: NET.index("kernel_size")], "line 15: this block is never closed"),
    (IMAGE + "}", "line 2: this } closes nothing"),
    (IMAGE + 'layer { name: "a }', "line 2: a string is not closed"),
    (IMAGE + "a {" * 99, "line 2: .* more than 32 deep"),
    (NET.replace("num_output: 4", "num_ouput: 4"), "line 19: .* no field 'num_ouput'. Did you mean 'num_output'"),
    (NET.replace("include { phase: TEST }", "incldue { phase: TEST }"), "line 11: .* Did you mean 'include'"),
    (NET.replace("pool: MAX", "pool: AVG"), "line 27: pool cannot be AVG. Write one of MAX, AVE"),
    (NET.replace('"ReLU"', '"Relu"'), "Relu: layer 'relu' at line 21. Did you mean 'ReLU'"),
    (NET.replace('"ReLU"', "“ReLU”"), "line 21.* straight quotes"),
    (NET.replace('"ReLU"', "RELU"), "line 21.* straight quotes"),
    (NET.replace('layer { name: "relu"', 'layr { name: "relu"'), "line 21: .* Did you mean 'layer'"),
    (NET, "line 3, layer 'train': .* --input-shape data=1,3,8,8"),
    (IMAGE + 'layer { name: "a" bottom: "data" top: "a" }', "line 2: layer 'a' has no type"),
    ('layers { layer { name: "a" type: "conv" } }', "upgrade_net_proto_text"),
    ('input: "a" input: "b" input_dim: [1, 2, 3, 4]\n' + layer("ReLU", "r", "a"), "four input_dim"),
    (IMAGE + layer("ReLU", "a", "b") + layer("ReLU", "b", "a"), "line 2.* 'b' is only written later.* cycle"),
    (IMAGE + layer("ReLU", "a", "dta"), "Did you mean 'data'"),
    (IMAGE + layer("ReLU", "a") + layer("TanH", "b", top="a"), "line 3.* already written by layer 'a'"),
    (IMAGE + layer("ReLU", "a", fields='include { stage: "x" }') + layer("ReLU", "b", "a"), "Choose a stage"),
    (IMAGE + layer("ReLU", "a", "data data"), "2 bottom"),
    (IMAGE + conv("kernel_size: 3"), "num_output is missing"),
    (IMAGE + conv("num_output: 2 num_output: 3"), "num_output is given twice"),
    (IMAGE + conv("num_output: 2"), "kernel_size is missing"),
    (IMAGE + conv("num_output: 2 kernel_size: 9"), r"leaves nothing of its bottom, \[1, 4, 8, 8\]"),
    (IMAGE + conv("num_output: 2 kernel_size: 1 group: 3"), "group is 3"),
    (IMAGE + conv('num_output: 2 kernel_size: 1 weight_filler { type: "he" }'), "no filler of type 'he'"),
    (IMAGE + conv("num_output: 2 kernel_size: 1 weight_filler { value: nan }"), "value is nan"),
    (IMAGE + conv("num_output: 200000000 kernel_size: 1"), "past the limit"),
    (IMAGE + pool("kernel_size: 1 stride: 2"), "round_mode: FLOOR"),
    (IMAGE + pool("kernel_size: 2 pool: STOCHASTIC"), "STOCHASTIC pooling is not supported"),
    (IMAGE + pool("kernel_size: 2") + layer("Eltwise", "e", "data p"), r"\[1, 4, 8, 8\] and \[1, 4, 7, 7\]"),
    (IMAGE + layer("Reshape", "r", fields="reshape_param { shape { dim: [0, 7, -1] } }"), "cannot be reshaped"),
    (IMAGE + linear("a", fields='param { name: "w" }') + linear("b", "a", fields='param { name: "w" }'), "shared"),
    (IMAGE + layer("LRN", "n", fields="lrn_param { beta: 0 }"), "must be positive"),
    (source([1, 0]) + layer("ReLU", "r"), r"\[1, 0\] is no shape"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_net_is_refused_with_its_place(content, message, tmp_path):
    with pytest.raises(CometError, match=message) as caught:
        read_text(tmp_path, content)
    assert "net.prototxt" in str(caught.value)


def test_all_unsupported_types_come_first(tmp_path):
    text = layer("Data", "data", "", "data_param { fork_field: 1 }")
    text += layer("Reorg", "a", fields="reorg_param { stride: 2 }")
    text += 'layers { name: "b" type: ROI_POOLING bottom: "a" top: "b" }\n'
    text += layer("DetectionEvaluate", "c", "b", "include { phase: TEST }")
    with pytest.raises(CometError, match=r"(?s)Reorg: .*line 2.*ROI_POOLING: .*line 3.*DetectionEvaluate"):
        read_text(tmp_path, text)


def test_an_unknown_loss_is_not_dropped_in_silence(tmp_path):
    with pytest.raises(CometError, match="CenterLoss"):
        read_text(tmp_path, NET + layer("CenterLoss", "center", "pool label"), input_shapes={"data": (1, 1, 8, 8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["logit"]}, "Did you mean 'logits'"),
        ({"outputs": ["loss"]}, r"Use one of its bottoms, \['logits', 'label'\]"),
        ({"input_shapes": {"image": (1, 1)}}, r"no input 'image'.*\['data', 'label'\]"),
        ({"input_shapes": {"data": (8, 8)}}, "needs a batch, channels"),
        ({"weights": "absent.caffemodel"}, "absent.caffemodel does not exist"),
    ],
)
def test_options_that_do_not_fit(options, message, tmp_path):
    with pytest.raises(CometError, match=message):
        read_text(tmp_path, NET, **{"input_shapes": {"data": (1, 1, 8, 8)}, **options})


W, B = np.ones((3, 4), np.float32), np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (b"\x89HDF\r\n", "HDF5"),
        (NET.encode(), "not a .caffemodel"),
        (b"\x08\x05", "holds no weights"),
        (caffemodel({"fc": [W, B]})[:-5], "truncated"),
        (caffemodel({"other": [W, B]}), "none of the layers.* other"),
        (caffemodel({"fc": [W.T, B]}), r"line 2, layer 'fc'.* \[3, 4\], but \[4, 3\].* rename the layer"),
        (caffemodel({"fc": [W]}), r"takes 2 array\(s\).* has 1"),
    ],
    ids=range(9),
)
def test_broken_weights(content, message, tmp_path):
    with pytest.raises(CometError, match=message) as caught:
        read_text(tmp_path, source([1, 4]) + linear("fc"), weights=write(tmp_path, content, "w.caffemodel"))
    assert "w.caffemodel" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SOLVER.replace("momentum", "momentun"), "line 5: .* Did you mean 'momentum'"),
        (SOLVER.replace("multistep", "cosine"), "lr_policy cannot be 'cosine'"),
        (SOLVER.replace("multistep", "step"), "stepsize is missing"),
        (SOLVER.replace("Nesterov", "AdamW"), "Use one of SGD"),
        (SOLVER.replace("base_lr", "#"), "no base_lr"),
        (NET, "defines a net"),
    ],
    ids=range(6),
)
def test_broken_solvers(text, message, tmp_path):
    with pytest.raises(CometError, match=f"solver.prototxt.*{message}"):
        converted(tmp_path, NET, text)


def test_limits(tmp_path):
    with pytest.raises(CometError, match="limit of 16 MiB"):
        read_text(tmp_path, b" " * (prototxt.MAX_BYTES + 1))
    with pytest.raises(CometError, match="more than 50,000 layers"):
        read_text(tmp_path, "layer {}\n" * (prototxt.MAX_BLOCKS + 1))


def damage(text, rng, words):
    """Replace, drop or repeat a few words, mostly numbers, so that many results still parse."""
    tokens = re.findall(r'"[^"]*"|\S+', re.sub(r"#.*", "", text).replace("[", "[ ").replace("]", " ]"))
    numbers = ["0", "1", "2", "3", "5", "-1", "-2", "-7", "0.5", "1e30", "1e-46", "inf", "2147483647", "4294967295"]
    for _ in range(rng.randint(1, 3)):
        numeric = [index for index, token in enumerate(tokens) if re.fullmatch(r"-?[\d.]+,?", token)]
        index = rng.choice(numeric) if numeric and rng.random() < 0.6 else rng.randrange(len(tokens))
        if index in numeric:
            tokens[index] = rng.choice(numbers) + "," * tokens[index].endswith(",")
        elif tokens[index].startswith('"'):
            tokens[index] = rng.choice([word for word in words if word.startswith('"')])
        else:
            tokens[index : index + 2] = rng.choice([[], tokens[index : index + 2] * 2, rng.sample(words, 2)])
    return " ".join(tokens)


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_net_is_refused_or_runs(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "MAX_SAMPLE_ELEMENTS", 10**5)
    rng, imported = random.Random(seed), 0
    texts = [text for text, _ in recorded_nets().values()] + [NET.replace("mean_value: 33", "mean_value: [1, 2]")] * 5
    texts += [path.read_text() for path in sorted((DATA / "caffe-rules").glob("*.prototxt"))]
    words = sorted({*re.findall(r'"[^"]*"|\S+', " ".join(texts)), '""', '"\\377"'})
    for _ in range(300):
        text = damage(rng.choice(texts), rng, words)
        solver = write(tmp_path, damage(SOLVER, rng, words), "solver.prototxt") if rng.random() < 0.2 else None
        try:
            with warnings.catch_warnings(action="ignore"):
                model = read_text(tmp_path, text, solver=solver)
        except CometError:
            continue
        imported += 1
        shapes = [[size if isinstance(size, int) else 2 for size in value.shape] for value in model.graph.inputs]
        results = run(model, *(np.zeros(shape, np.float32) for shape in shapes))
        for value, result in zip(model.graph.outputs, results, strict=True):
            sizes = zip(value.shape, result.shape, strict=True)
            assert all(declared == size for declared, size in sizes if isinstance(declared, int)), text
    assert imported > 20


def test_damaged_bytes_raise_nothing_but_refusals(tmp_path):
    rng, imported = random.Random(0), 0
    paths = sorted((DATA / "caffe-rules").glob("*.prototxt"))
    for _ in range(400):
        net = rng.choice(paths)
        files = [bytearray(net.read_bytes()), bytearray(net.with_suffix(".caffemodel").read_bytes())]
        victim = rng.choice(files)
        start = rng.randrange(len(victim))
        victim[start : start + rng.choice([0, 1, 1, 1, 4, 9999])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
        with contextlib.suppress(CometError), warnings.catch_warnings(action="ignore"):
            caffe.read(write(tmp_path, bytes(files[0])), weights=write(tmp_path, bytes(files[1]), "w.caffemodel"))
            imported += 1
    assert 0 < imported < 400
