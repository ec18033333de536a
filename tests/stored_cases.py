"""Data sets on disk, written without the code under test."""

import io
import struct
from pathlib import Path

import h5py
import lmdb
import numpy as np
from PIL import Image


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def datum(x, label, encoded=False):
    """Caffe's Datum for a (channels, height, width) picture. An encoded one is stored as a PNG of BGR pixels."""
    record = b"\x28" + _varint(int(label))
    if encoded:
        stream = io.BytesIO()
        Image.fromarray(np.squeeze(x[::-1].transpose(1, 2, 0))).save(stream, "png")
        return record + b"\x38\x01\x22" + _varint(stream.tell()) + stream.getvalue()
    record += b"".join(bytes([8 * field]) + _varint(size) for field, size in enumerate(x.shape, 1))
    if x.dtype == np.uint8:
        return record + b"\x22" + _varint(x.size) + x.tobytes()
    return record + b"".join(b"\x35" + struct.pack("<f", value) for value in x.ravel())


def write_records(path, records):
    Path(path).mkdir(parents=True)
    with lmdb.open(str(path), map_size=2**26) as database, database.begin(write=True) as writing:
        for number, record in enumerate(records):
            writing.put(b"%08d_name" % number, record)
    return Path(path)


def write_lmdb(path, x, y, encoded=False):
    x = x[:, None] if x.ndim == 3 else x
    return write_records(path, (datum(*pair, encoded) for pair in zip(x, y, strict=True)))


def write_hdf5(path, arrays, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return Path(path)


def write_arrays(folder, files):
    """`files` maps each file's name to its array or, for HDF5 and .npz, to its arrays by name."""
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            write_hdf5(path, content)
    return Path(folder)
