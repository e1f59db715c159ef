"""Times moving a Megatron run of a billion parameters with its optimizer state, 14 GB in all."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import SECONDS_AFTER_COPY, measure, prepare, size_of
from benchmarks.models import MODELS
from benchmarks.tables import print_table

MODEL = MODELS["llama"] | {"num_hidden_layers": 14}


def write(folder):
    """As `fully_reshardable`. It runs in a process of its own, to keep the parent small."""
    from benchmarks.synthetic import Noise
    from weightferry import engine
    from weightferry.dialects.hf import config
    from weightferry.findings import Findings
    from weightferry.formats.megatron.format import TORCH_DIST
    from weightferry.model import Model
    from weightferry.model.training import SLOTS, TrainingSettings
    from weightferry.plan import Plan
    from weightferry.state_dict import Training
    from weightferry.storage.folder import FolderTarget
    from weightferry.tensors import DType
    from weightferry.tensors.arithmetic import cast

    architecture = config.read(MODEL, "the benchmark's model")[1]
    weights = {weight: Noise(weight, shape) for weight, shape in architecture.shapes().items()}
    state = TORCH_DIST.dialect.write(Model(architecture, weights), Findings())
    wide = {name: cast(tensor, DType.float32) for name, tensor in state.tensors.items()}
    settings = TrainingSettings(
        step=9, iteration=9, lr=1e-4, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1
    )
    training = Training(settings, dict.fromkeys(SLOTS, wide), frozenset())
    files = TORCH_DIST.lay_out(replace(state, training=training)).files
    target = FolderTarget(folder, overwrite=True, sources=())
    engine.execute(Plan(files), target, engine.Budget(4, 1 << 27))


def row(folder):
    source, out = folder / "source", folder / "out"
    measure(sys.executable, "-m", "benchmarks.training_state", source)
    prepare(source, out, cold=True)
    copy = measure("sh", "-c", 'cp -R "$0" "$1" && sync', source, out)
    prepare(source, out, cold=True, pause=SECONDS_AFTER_COPY)
    ours = measure(sys.executable, "-m", "weightferry", "convert", source, out, "--to=megatron")
    numbers = size_of(out) / 1e9, copy.seconds, ours.seconds
    ratio = f"{ours.seconds / copy.seconds:.2f}"
    return *(f"{number:.1f}" for number in numbers), ratio, f"{ours.peak_mib:.0f}"


def main():
    folder = Path(".bench").absolute() / f"training-state-{os.getpid()}"
    try:
        print_table(("GB, cold", "Copy (s)", "Ours (s)", "Ratio", "MiB"), [row(folder)])
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    write(Path(sys.argv[1])) if sys.argv[1:] else main()
