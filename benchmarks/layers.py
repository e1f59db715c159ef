"""`python -m benchmarks.layers`: how the CPU time for Cerebras' HDF5 grows with the layers."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import hollow
from benchmarks.models import MODELS
from benchmarks.tables import print_table
from weightferry import convert

LAYERS = 40, 400, 4000
# Odd sizes leave every tensor's end unaligned, which is the hardest case for libhdf5.
SETTINGS = MODELS["tiny"] | {"hidden_size": 6, "intermediate_size": 7, "vocab_size": 11}
SETTINGS |= {"num_attention_heads": 3, "num_key_value_heads": 3}
ROUTES = ("hf", "cs-2.3"), ("hf", "cs-2.10"), ("cs-2.3", "megatron"), ("cs-2.10", "megatron")


def cpu_seconds(folder, origin, to):
    started = time.process_time()
    convert(folder / origin, folder / to, to, overwrite=True)
    return time.process_time() - started


def rows(folder):
    folders = [folder / str(layers) for layers in LAYERS]
    for layers, each in zip(LAYERS, folders, strict=True):
        hollow.write(SETTINGS | {"num_hidden_layers": layers}, each / "hf", "hf")
    for origin, to in ROUTES:
        cpu_seconds(folders[0], origin, to)  # imports what the route needs
        yield f"{origin} to {to}", *(f"{cpu_seconds(each, origin, to):.2f}" for each in folders)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print_table(("CPU seconds", *(f"{n:,} layers" for n in LAYERS)), rows(Path(scratch)))
