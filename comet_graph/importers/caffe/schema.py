"""Caffe's file formats, as protobuf message classes built from a table.

A line of the table is `type: field field=default ...`. `[]` marks repeated fields. `A|B` is an enumeration
that counts from 0 and defaults to its first name. `field@7` fixes the number, which only binary files use.
The text messages also list fields that nothing reads, so that only a misspelt one is refused.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes exist only at run time

V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ACCURACY": "Accuracy",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "CONCAT": "Concat",
    "CONTRASTIVE_LOSS": "ContrastiveLoss",
    "CONVOLUTION": "Convolution",
    "CROP": "Crop",
    "DATA": "Data",
    "DECONVOLUTION": "Deconvolution",
    "DROPOUT": "Dropout",
    "DUMMY_DATA": "DummyData",
    "ELTWISE": "Eltwise",
    "EUCLIDEAN_LOSS": "EuclideanLoss",
    "EXP": "Exp",
    "FLATTEN": "Flatten",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "HINGE_LOSS": "HingeLoss",
    "IM2COL": "Im2col",
    "IMAGE_DATA": "ImageData",
    "INFOGAIN_LOSS": "InfogainLoss",
    "INNER_PRODUCT": "InnerProduct",
    "LRN": "LRN",
    "MEMORY_DATA": "MemoryData",
    "MULTINOMIAL_LOGISTIC_LOSS": "MultinomialLogisticLoss",
    "MVN": "MVN",
    "POOLING": "Pooling",
    "POWER": "Power",
    "RELU": "ReLU",
    "SIGMOID": "Sigmoid",
    "SIGMOID_CROSS_ENTROPY_LOSS": "SigmoidCrossEntropyLoss",
    "SILENCE": "Silence",
    "SLICE": "Slice",
    "SOFTMAX": "Softmax",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "SPLIT": "Split",
    "TANH": "TanH",
    "THRESHOLD": "Threshold",
    "WINDOW_DATA": "WindowData",
}

_ENGINE = "DEFAULT|CAFFE|CUDNN: engine"
_OLD_TRANSFORM = ["float: scale=1", "text: mean_file", "uint: crop_size", "bool: mirror"]
_AFFINE = "float: base=-1 scale=1 shift"

# Each of these is a field of a layer, and the name of that field's message.
_SETTINGS = {
    "accuracy_param": ["uint: top_k", "int: axis ignore_label"],
    "argmax_param": ["bool: out_max_val", "uint: top_k=1", "int: axis"],
    "batch_norm_param": ["bool: use_global_stats", "float: moving_average_fraction=0.999 eps=1e-5"],
    "bias_param": ["int: axis=1 num_axes=1", "filler: filler"],
    "clip_param": ["float: min=-inf max=inf"],
    "concat_param": ["int: axis=1", "uint: concat_dim"],
    "contrastive_loss_param": ["float: margin=1", "bool: legacy_version"],
    "convolution_param": [
        "uint: num_output group=1 kernel_h kernel_w stride_h stride_w pad_h pad_w",
        "uint[]: kernel_size stride pad dilation",
        "int: axis=1",
        "bool: bias_term=true force_nd_im2col",
        "filler: weight_filler bias_filler",
        _ENGINE,
    ],
    "crop_param": ["int: axis=2", "uint[]: offset"],
    "data_param": [
        "text: source",
        "uint: batch_size rand_skip prefetch",
        "bool: force_encoded_color",
        "LEVELDB|LMDB: backend",
        *_OLD_TRANSFORM,
    ],
    "dropout_param": ["float: dropout_ratio=0.5", "bool: scale_train=true"],
    "dummy_data_param": ["shape[]: shape", "uint[]: num channels height width", "filler[]: data_filler"],
    "eltwise_param": ["PROD|SUM|MAX: operation=SUM", "float[]: coeff", "bool: stable_prod_grad"],
    "elu_param": ["float: alpha=1"],
    "embed_param": ["uint: num_output input_dim", "bool: bias_term=true", "filler: weight_filler bias_filler"],
    "exp_param": [_AFFINE],
    "flatten_param": ["int: axis=1 end_axis=-1"],
    "hdf5_data_param": ["text: source", "uint: batch_size", "bool: shuffle"],
    "hdf5_output_param": ["text: file_name"],
    "hinge_loss_param": ["_|L1|L2: norm=L1"],
    "image_data_param": [
        "text: source root_folder",
        "uint: batch_size=1 new_height new_width rand_skip",
        "bool: is_color=true shuffle",
        *_OLD_TRANSFORM,
    ],
    "infogain_loss_param": ["text: source", "int: axis=1"],
    "inner_product_param": [
        "uint: num_output",
        "int: axis=1",
        "bool: bias_term=true transpose",
        "filler: weight_filler bias_filler",
    ],
    "input_param": ["shape[]: shape"],
    "interp_param": ["int: height width zoom_factor=1 shrink_factor=1 pad_beg pad_end"],
    "log_param": [_AFFINE],
    "loss_param": ["int: ignore_label", "FULL|VALID|BATCH_SIZE|NONE: normalization=VALID", "bool: normalize"],
    "lrn_param": [
        "uint: local_size=5",
        "float: alpha=1 beta=0.75 k=1",
        "ACROSS_CHANNELS|WITHIN_CHANNEL: norm_region",
        _ENGINE,
    ],
    "memory_data_param": ["uint: batch_size channels height width"],
    "mvn_param": ["bool: normalize_variance=true across_channels", "float: eps=1e-9"],
    "norm_param": ["bool: across_spatial=true channel_shared=true", "float: eps=1e-10", "filler: scale_filler"],
    "parameter_param": ["shape: shape"],
    "permute_param": ["uint[]: order"],
    "pooling_param": [
        "MAX|AVE|STOCHASTIC: pool",
        "uint: kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w",
        "bool: global_pooling ceil_mode=true",
        "CEIL|FLOOR: round_mode",
        _ENGINE,
    ],
    "power_param": ["float: power=1 scale=1 shift"],
    "prelu_param": ["filler: filler", "bool: channel_shared"],
    "prior_box_param": [
        "float[]: min_size max_size aspect_ratio variance",
        "bool: flip=true clip",
        "uint: img_size img_h img_w",
        "float: step step_h step_w offset=0.5",
    ],
    "reduction_param": ["_|SUM|ASUM|SUMSQ|MEAN: operation=SUM", "int: axis", "float: coeff=1"],
    "relu6_param": ["float: negative_slope", _ENGINE],
    "relu_param": ["float: negative_slope", _ENGINE],
    "reshape_param": ["shape: shape", "int: axis num_axes=-1"],
    "scale_param": ["int: axis=1 num_axes=1", "bool: bias_term", "filler: filler bias_filler"],
    "shuffle_channel_param": ["uint: group=1"],
    "sigmoid_param": [_ENGINE],
    "slice_param": ["int: axis=1", "uint: slice_dim", "uint[]: slice_point"],
    "softmax_param": ["int: axis=1", _ENGINE],
    "spp_param": ["uint: pyramid_height", "MAX|AVE|STOCHASTIC: pool", _ENGINE],
    "swish_param": ["float: beta=1"],
    "tanh_param": [_ENGINE],
    "threshold_param": ["float: threshold"],
    "tile_param": ["int: axis=1 tiles"],
    "transform_param": ["float[]: mean_value", "bool: force_color force_gray", *_OLD_TRANSFORM],
    "upsample_param": [
        "float: scale=2",
        "uint: scale_h scale_w upsample_h upsample_w stride=2 stride_h stride_w",
        "bool: pad_out_h pad_out_w",
    ],
    "window_data_param": [
        "text: source root_folder crop_mode",
        "uint: batch_size context_pad",
        "float: fg_threshold bg_threshold fg_fraction",
        "bool: cache_images",
        *_OLD_TRANSFORM,
    ],
}

# The three layer messages begin alike, so the bytes of one can be read as another.
_WIRING = ["text: name", "text[]: bottom top", "rule[]: include exclude", "float[]: loss_weight"]
_LAYER = [*_WIRING, "blob[]: blobs", *(f"{name}: {name}" for name in _SETTINGS)]

_TEXT = {
    "net": [
        "text: name",
        "text[]: input",
        "int[]: input_dim",
        "shape[]: input_shape",
        "state: state",
        "bool: force_backward debug_info",
        "block[]: layer layers",
    ],
    "block": [],  # stands for a part of the file that is parsed on its own
    "wiring": _WIRING,
    "layer": [*_LAYER, "text: type", "param[]: param", "TRAIN|TEST: phase", "bool[]: propagate_down"],
    "layers": [
        *_LAYER,
        "|".join(V1_TYPES) + ": type",
        "text[]: param",
        "float[]: blobs_lr weight_decay",
        "STRICT|PERMISSIVE[]: blob_share_mode",
    ],
    "param": ["text: name", "float: lr_mult=1 decay_mult=1", "STRICT|PERMISSIVE: share_mode"],
    "state": ["TRAIN|TEST: phase", "int: level", "text[]: stage"],
    "rule": ["TRAIN|TEST: phase", "int: min_level max_level", "text[]: stage not_stage"],
    "shape": ["long[]: dim@1"],
    "blob": ["shape: shape", "int: num channels height width", "float[]: data diff double_data double_diff"],
    "filler": [
        "text: type=constant",
        "float: value min max=1 mean std=1",
        "int: sparse=-1",
        "FAN_IN|FAN_OUT|AVERAGE: variance_norm",
    ],
    "solver": [
        "text: net train_net type=SGD lr_policy=fixed regularization_type=L2 snapshot_prefix",
        "text[]: test_net weights",
        "block: net_param train_net_param",
        "block[]: test_net_param",
        "state: train_state",
        "state[]: test_state",
        "float: base_lr gamma power momentum momentum2=0.999 rms_decay=0.99 delta=1e-8",
        "float: weight_decay clip_gradients=-1",
        "uint: max_iter iter_size=1 stepsize test_interval display average_loss snapshot",
        "uint[]: stepvalue test_iter",
        "long: random_seed=-1 device_id",
        "bool: test_compute_loss test_initialization snapshot_diff snapshot_after_train debug_info layer_wise_reduce",
        "SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM: solver_type",
        "HDF5|BINARYPROTO: snapshot_format",
        "CPU|GPU: solver_mode",
    ],
}

# Packed numbers are declared as bytes, which NumPy can view without a Python object for each.
_BINARY = {
    "stored_net": ["stored_layer[]: layer@100", "stored_v1_layer[]: layers@2"],
    "stored_layer": ["bytes: name@1", "stored_blob[]: blobs@7"],
    "stored_v1_layer": ["bytes: name@4", "stored_blob[]: blobs@6", "stored_v0_layer: layer@1"],
    "stored_v0_layer": ["bytes: name@1", "stored_blob[]: blobs@50"],
    "stored_blob": ["int: num@1 channels@2 height@3 width@4", "bytes[]: data@5 double_data@8", "shape: shape@7"],
    "datum": ["int: channels@1 height@2 width@3 label@5", "bytes: data@4", "single[]: float_data@6", "bool: encoded@7"],
}

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "float": _Field.TYPE_DOUBLE,  # so that a learning rate of 0.01 stays 0.01
    "int": _Field.TYPE_INT32,
    "long": _Field.TYPE_INT64,
    "single": _Field.TYPE_FLOAT,
    "text": _Field.TYPE_STRING,
    "uint": _Field.TYPE_UINT32,
}


def _add_field(message: descriptor_pb2.DescriptorProto, kind: str, entry: str) -> None:
    entry, _, default = entry.partition("=")
    name, _, number = entry.partition("@")
    field = message.field.add(name=name, number=int(number) if number else len(message.field) + 1)
    field.label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
    kind = kind.removesuffix("[]")
    if default:
        field.default_value = default
    if kind in _SCALARS:
        field.type = _SCALARS[kind]
    elif "|" in kind:
        enum = message.enum_type.add(name=f"{name}_choices")
        for value, choice in enumerate(kind.split("|")):
            if choice != "_":
                enum.value.add(name=choice, number=value)
        field.type, field.type_name = _Field.TYPE_ENUM, f".{message.name}.{enum.name}"
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"


def _build_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="caffe", syntax="proto2")
    for name, lines in (_SETTINGS | _TEXT | _BINARY).items():
        message = file.message_type.add(name=name)
        for line in lines:
            kind, entries = line.split(": ")
            for entry in entries.split():
                _add_field(message, kind, entry)
    pool = descriptor_pool.DescriptorPool()  # our own, so that pycaffe can be imported beside it
    pool.Add(file)
    return pool


_POOL = _build_pool()


def new(name: str, /, **fields: Any) -> Message:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))(**fields)


def choice(message: Message, field: str) -> str:
    """The name of an enumeration field's value."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name
