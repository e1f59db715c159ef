"""The samples of the trainers that use Hugging Face's names."""

import json
import shutil

from support import samples
from weightferry.containers import safetensors
from weightferry.storage import locate

_KINDS = ("automodel", "dcp", "deepspeed", "trainer", "veomni", "verl")
FOLDERS = {
    name: folder
    for archive in ("trainers", "more_trainers")
    for name, folder in samples.folders(archive).items()
    if name.startswith(_KINDS)
}
WHOLE_MODELS = [name for name in FOLDERS if not name.endswith("_lora")]


def copy_of(name, folder):
    return shutil.copytree(FOLDERS[name] / "checkpoint", folder / "run")


def base_for(name):
    """The options for a run whose trainer saves no config."""
    has_config = any((FOLDERS[name] / "checkpoint").rglob("config.json"))
    return {} if has_config else {"base": FOLDERS[name] / "expected_hf"}


def contents(file):
    tensors = safetensors.read(locate(file))
    return {name: (t.shape, t.dtype, t.read().tobytes()) for name, t in tensors.items()}


def weights(folder):
    return contents(folder / "model.safetensors")


def expected(name):
    return weights(FOLDERS[name] / "expected_hf")


def expected_slot(name, slot):
    saved = contents(FOLDERS[name] / "expected_optimizer.safetensors")
    return {key.partition("/")[2]: v for key, v in saved.items() if key.startswith(f"{slot}/")}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
