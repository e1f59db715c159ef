"""Writes a full-size checkpoint as sparse files with only headers: hollow.py MODEL FOLDER FORMAT"""

import sys
from pathlib import Path

from benchmarks.models import MODELS
from weightferry.dialects.hf import config
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.pipeline.fit import fit
from weightferry.pipeline.target import Target
from weightferry.tensors import DType, Zeros
from weightferry.tensors.in_memory import InMemory


def write(settings, folder, name):
    family, architecture = config.read(settings, "the benchmark's model")
    weights = {w: Zeros(shape, DType.bfloat16) for w, shape in architecture.shapes().items()}
    model = Model(architecture, weights, family=family.model_type, hf_config=settings)
    model.files["tokenizer_config.json"] = InMemory(b"{}")  # NeMo needs one
    target, findings = Target.of(name, {}), Findings()
    state = target.format.dialect.write(fit(model, None, target, findings), findings)
    for file in target.format.lay_out(state).files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / file.name).open("wb") as out:
            out.truncate(file.size)
            for extent in file.extents:
                if isinstance(extent.content, bytes):
                    out.seek(extent.offset)
                    out.write(extent.content)
    next(folder.rglob("tokenizer_config.json")).write_text("{}")


if __name__ == "__main__":
    write(MODELS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3])
