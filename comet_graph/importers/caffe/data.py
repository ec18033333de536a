"""Layers that bring data in: the shapes of the net's inputs, and how training should feed them."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from comet_graph import recipe
from comet_graph.errors import CometError
from comet_graph.importers.caffe import losses, schema
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.schema import Message
from comet_graph.importers.caffe.wiring import Wiring, Write
from comet_graph.ir.builder import Shape

FIRST_INPUT = "*"  # a key of input_shapes, for callers that know the data but not the net

# Each type, and the field that holds its settings.
DATA_LAYERS = {
    "Data": "data_param",
    "DummyData": "dummy_data_param",
    "HDF5Data": "hdf5_data_param",
    "ImageData": "image_data_param",
    "Input": "input_param",
    "MemoryData": "memory_data_param",
    "WindowData": "window_data_param",
}
_WITH_CLASS_LABELS = ("Data", "ImageData", "MemoryData", "WindowData")
_ENDS = (*losses.LOSS_LAYERS, *losses.IGNORED_LAYERS)


def inputs(wiring: Wiring) -> list[Write]:
    """What the caller may supply. That includes the tops of a data layer we can't run, such as a Python one."""
    sources = [layer for layer in wiring.layers if not layer.spec.bottom and layer.type != "Parameter"]
    # DummyData stands in for the data when it is alone, and makes constants otherwise.
    real = [layer for layer in sources if not is_constant(layer)]
    return [write for layer in real or sources for write in wiring.tops[layer]]


def is_constant(layer: Layer) -> bool:
    fillers = layer.spec.dummy_data_param.data_filler
    return layer.type == "DummyData" and all(filler.type == "constant" for filler in fillers)


def given_shapes(writes: list[Write], input_shapes: Mapping[str, Sequence[int]], place: str) -> dict[Write, Shape]:
    by_name = {write.blob: write for write in writes}
    shapes = {}
    for name, sizes in sorted(input_shapes.items(), key=lambda item: item[0] != FIRST_INPUT):
        write = next(iter(writes), None) if name == FIRST_INPUT else by_name.get(name)
        if write is None:
            raise CometError(f"{place} has no input {name!r}. Give --input-shape for one of {list(by_name)}.")
        try:
            shape = tuple(operator.index(size) for size in sizes)
        except TypeError:
            raise CometError(f"{place}: the shape of {name!r} must be whole numbers, not {sizes!r}.") from None
        crop = _transform(write.layer).crop_size
        if name == FIRST_INPUT and crop and len(shape) == 4:
            shape = (*shape[:2], crop, crop)
        shapes[write] = shape
    return shapes


def declared_shape(write: Write) -> Shape | None:
    """None where only the data would tell."""
    layer = write.layer
    shapes = _listed_shapes(layer)
    if len(shapes) not in (0, 1, len(layer.spec.top)):
        raise layer.error(f"it has {len(layer.spec.top)} tops and {len(shapes)} shapes. Give one shape, or one each.")
    if shapes:
        return shapes[write.index % len(shapes)]
    if layer.type not in _WITH_CLASS_LABELS:
        return None
    settings = _settings(layer)
    batch = settings.batch_size or 1
    if write.index > 0:
        return (batch,)
    if layer.type == "MemoryData":
        return (batch, settings.channels, settings.height, settings.width)
    crop = _transform(layer).crop_size
    channels, sizes = _channels(layer), [crop, crop] if crop else _resize(layer)
    return (batch, channels, *sizes) if channels and sizes else None


def missing_shape(write: Write) -> CometError:
    crop = _transform(write.layer).crop_size
    example = f"1,3,{crop},{crop}" if crop else "BATCH,CHANNELS,HEIGHT,WIDTH"
    return write.layer.error(
        f"the file does not give the shape of {write.blob!r}. Add --input-shape {write.blob}={example} "
        "(in Python, input_shapes=)."
    )


def batch_size(layer: Layer) -> int | None:
    if layer.type not in DATA_LAYERS:
        return None
    shapes = _listed_shapes(layer)
    return next(iter(shapes[0]), None) if shapes else getattr(_settings(layer), "batch_size", 0) or None


def feed(layers: list[Layer]) -> recipe.Feed | None:
    """From the layers that read a data set. A deploy file's Input is only an example, so it gives none."""
    readers = [one for one in layers if one.type in DATA_LAYERS.keys() - {"Input", "DummyData"} and one.spec.top]
    if not readers:
        return None
    # Labels may have a layer of their own, and it may come first.
    taken = [blob for one in layers if one.type not in _ENDS for blob in one.spec.bottom]
    readers.sort(key=lambda reader: [*taken, reader.spec.top[0]].index(reader.spec.top[0]))
    first, *others = map(_feed, readers)
    for one in (first, *others):
        one.labels = [blob for blob in one.blobs if blob not in taken]
        if one.kind == "HDF5Data":  # its tops go by name, in any order
            one.blobs.sort(key=one.labels.__contains__)
    first.others = others
    return first


def _feed(layer: Layer) -> recipe.Feed:
    transform, settings = _transform(layer), _settings(layer)
    if transform.mean_file and transform.mean_value:
        raise layer.error("it has both mean_file and mean_value. Keep one.")
    if not transform.scale:
        raise layer.error("its scale is 0, which would erase the data. Correct it.")
    source = getattr(settings, "source", "")
    return recipe.Feed(
        blobs=list(layer.spec.top),
        batch_size=batch_size(layer),
        scale=transform.scale,
        mean_values=list(transform.mean_value),
        mean_file=_locate(transform.mean_file, layer) or transform.mean_file or None,
        crop_size=transform.crop_size or None,
        mirror=transform.mirror,
        resize=_resize(layer),
        source=source or None,
        found_at=_locate(source, layer),
        kind=schema.choice(settings, "backend") if layer.type == "Data" else layer.type,
        root_folder=getattr(settings, "root_folder", ""),
        channels=_channels(layer),
    )


def _locate(written: str, layer: Layer) -> str | None:
    """From the current folder, as Caffe does. Failing that, from where Caffe was probably run."""
    relative, folders = Path(written.replace("\\", "/")), layer.block.path.absolute().parents
    candidates = [relative.absolute(), *(folder / relative for folder in folders), folders[0] / relative.name]
    return next((str(path) for path in candidates if written and os.path.exists(path)), None)


def _settings(layer: Layer) -> Message:
    return getattr(layer.spec, DATA_LAYERS[layer.type])


def _listed_shapes(layer: Layer) -> list[Shape]:
    if layer.type not in ("Input", "DummyData"):
        return []
    settings = _settings(layer)
    if layer.type == "Input" or settings.shape:
        return [tuple(shape.dim) for shape in settings.shape]
    axes = (settings.num, settings.channels, settings.height, settings.width)
    count = max(map(len, axes))
    if any(len(axis) not in (1, count) for axis in axes):
        raise layer.error("give num, channels, height and width once each, or once for each top.")
    return [tuple(axis[index % len(axis)] for axis in axes) for index in range(count)]


def _transform(layer: Layer) -> Message:
    """Older files keep these settings beside the data's source."""
    transform = type(layer.spec.transform_param)()
    if layer.type in ("Data", "ImageData", "WindowData"):
        for field, value in _settings(layer).ListFields():
            if field.name in transform.DESCRIPTOR.fields_by_name:
                setattr(transform, field.name, value)
    transform.MergeFrom(layer.spec.transform_param)
    return transform


def _channels(layer: Layer) -> int | None:
    transform = _transform(layer)
    if layer.type == "ImageData":
        return 3 if layer.spec.image_data_param.is_color else 1
    if layer.type == "WindowData" or transform.force_color or layer.spec.data_param.force_encoded_color:
        return 3
    if transform.force_gray:
        return 1
    return len(transform.mean_value) if len(transform.mean_value) > 1 else None


def _resize(layer: Layer) -> list[int] | None:
    settings = layer.spec.image_data_param
    return [settings.new_height, settings.new_width] if settings.new_height and settings.new_width else None
