"""A script that walks an LMDB file and prints every so many keys: `lmdb_keys.py FILE STRIDE WITH_VALUES`.

It runs in a process of its own, because LMDB answers a damaged page by aborting.
"""

import itertools
import sys

import lmdb

_STRIDES_AT_ONCE = 64


def print_keys(file: str, stride: int, with_values: bool) -> None:
    start, step = b"", stride * _STRIDES_AT_ONCE
    while True:
        # Opened anew for each stretch, or all the pages walked would stay resident.
        with lmdb.open(file, subdir=False, readonly=True, lock=False) as database, database.begin() as reading:
            cursor = reading.cursor()
            cursor.set_range(start)
            every = (key for key, _ in cursor) if with_values else cursor.iternext(values=False)
            keys = list(map(bytes, itertools.islice(every, step + 1)))
        if any(first >= second for first, second in itertools.pairwise(keys)):
            sys.exit("its keys are out of order")
        for key in keys[:step:stride]:
            print(key.hex())
        if len(keys) <= step:
            return
        start = keys[step]


if __name__ == "__main__":
    print_keys(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True")
