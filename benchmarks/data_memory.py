"""Shows that `train` needs no more memory when its data grows tenfold. Linux.

    python benchmarks/data_memory.py [--samples 4000] [--workers 2] [--folder SCRATCH] [--format HDF5]

Each run is a whole epoch of a network so small that reading is all that could take memory. The figures are peak
resident memory, which counts the pages of mapped files too. An .npz file, which is read whole, is there to compare.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import h5py
import lmdb
import numpy as np

PICTURES = np.random.default_rng(0).integers(0, 256, (100, 3, 128, 128), np.uint8)  # repeated
NET = """
layer { name: "data" type: "Data" top: "data" top: "label" data_param { batch_size: 64 }
        transform_param { crop_size: 16 } }
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" inner_product_param { num_output: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
TRAIN = """
import resource, sys
from comet_graph.cli import main
main(sys.argv[1:], standalone_mode=False)
print(*(resource.getrusage(who).ru_maxrss // 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
"""


def write_lmdb(folder: Path, labels: np.ndarray) -> Path:
    header = b"\x08\x03\x10\x80\x01\x18\x80\x01\x22\x80\x80\x03"  # a Datum's 3, 128, 128 and the length of its data
    with lmdb.open(str(folder), map_size=2 * len(labels) * PICTURES[0].nbytes) as database:
        for start in range(0, len(labels), len(PICTURES)):
            with database.begin(write=True) as writing:
                for row, picture in enumerate(PICTURES, start):
                    writing.put(b"%08d" % row, header + picture.tobytes() + bytes([0x28, labels[row]]))
    return folder


def write_hdf5(folder: Path, labels: np.ndarray) -> Path:
    with h5py.File(folder / "data.h5", "w") as file:
        file["label"] = labels
        samples = file.create_dataset("data", (len(labels), *PICTURES.shape[1:]), np.uint8)
        for start in range(0, len(labels), len(PICTURES)):
            samples[start : start + len(PICTURES)] = PICTURES
    return folder / "data.h5"


def write_npy(folder: Path, labels: np.ndarray) -> Path:
    """A part at a time, since a child process starts with its parent's peak."""
    np.save(folder / "y.npy", labels)
    with (folder / "x.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), *PICTURES.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(0, len(labels), len(PICTURES)):
            PICTURES.tofile(file)
    return folder


def write_npz(folder: Path, labels: np.ndarray) -> Path:
    np.savez(folder / "data.npz", x=np.broadcast_to(PICTURES[0], (len(labels), *PICTURES.shape[1:])), y=labels)
    return folder / "data.npz"


WRITERS = {"LMDB": write_lmdb, "HDF5": write_hdf5, ".npy": write_npy, ".npz": write_npz}


def peaks(scratch: Path, kind: str, count: int, workers: int) -> list[str]:
    """In MiB: the trainer's, and its largest worker's."""
    folder = scratch / "data"
    folder.mkdir()
    (scratch / "net.prototxt").write_text(NET)
    words = ["train", scratch / "net.prototxt", "--data", WRITERS[kind](folder, np.arange(count) % 2)]
    words += ["-o", scratch / "run", "--epochs", 1, "--lr", 1e-6, "--workers", workers, "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", TRAIN, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    trainer, worker = done.stdout.split()[-2:]
    return [trainer, worker if workers else "-"]


@click.command(help=__doc__)
@click.option("--samples", default=4000, help="Of 48 KiB each, in the smaller set.")
@click.option("--workers", default=2)
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="On a disk, with room for the data.")
@click.option("--format", "kinds", type=click.Choice(list(WRITERS)), multiple=True, help="Default: all.")
def main(samples: int, workers: int, folder: str | None, kinds: tuple[str, ...]) -> None:
    samples = max(1, samples // len(PICTURES)) * len(PICTURES)
    click.echo(f"{'format':8}{'data MiB':>10}{'trainer MiB':>14}{'worker MiB':>13}")
    for kind in kinds or WRITERS:
        for count in (samples, 10 * samples):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                trainer, worker = peaks(Path(scratch), kind, count, workers)
            click.echo(f"{kind:8}{count * PICTURES[0].nbytes // 2**20:>10}{trainer:>14}{worker:>13}")


if __name__ == "__main__":
    main()
