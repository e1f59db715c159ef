"""Reads NeMo 1 and 2, and writes NeMo 2."""

from dataclasses import dataclass
from typing import ClassVar

from weightferry import side_files
from weightferry.containers import tar
from weightferry.containers.documents import json_bytes, read_yaml, yaml_bytes
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.nemo.dialect import TOKENIZER, Nemo
from weightferry.dialects.nemo.model_yaml import MODEL_YAML
from weightferry.dialects.nemo.nemo_1 import CONFIG, Nemo1
from weightferry.errors import UsageError, some
from weightferry.findings import Findings
from weightferry.formats.interface import SHARD_BYTES, Format, Output, Source
from weightferry.formats.megatron import dist_writer
from weightferry.formats.nemo import archive, fiddle, folder
from weightferry.formats.nemo.folder import CONTEXT, WEIGHTS
from weightferry.model import Model
from weightferry.plan import OutputFile
from weightferry.side_files import sidecar
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location

_MARKERS = {CONTEXT, WEIGHTS, CONFIG}


@dataclass(frozen=True, kw_only=True)
class NemoFolder(Format):
    """Megatron's torch_dist in `weights/`, beside the description of the model in `context/`."""

    config_name: ClassVar = MODEL_YAML

    max_shard_size: int | None = None

    @property
    def dialect(self) -> Nemo:
        return Nemo()

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        if location.is_dir() and not _MARKERS & set(location.names()):
            found = [name for name in location.names() if name.lower().endswith(".nemo")]
            if len(found) != 1:
                raise UsageError(
                    f"{location} is no NeMo checkpoint. Name a folder with {CONTEXT}/ and "
                    f"{WEIGHTS}/, or one .nemo file{f' of {some(found)}' if found else ''}."
                )
            location /= found[0]
        if location.is_file():
            if tar.is_compressed(location):
                findings.note(f"{location} is compressed, so it was unpacked in TMPDIR first.")
            location = _within_top_folders(tar.TarPath.open(location))
        if (location / CONFIG).is_file():
            return archive.read(location, options, findings)
        return folder.read(location, options, findings)

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        return folder.read_adapter(location, findings)

    def read_config(self, file: Location) -> Source:
        document = read_yaml(file)
        kind, dialect = (MODEL_YAML, Nemo()) if "config" in document else (CONFIG, Nemo1())
        state = StateDict(where=file, configs={kind: ConfigFile(document, file)})
        return Source(state=state, dialect=dialect, format="nemo", folder=None)

    def lay_out(self, state: StateDict) -> Output:
        described, most = state.configs[MODEL_YAML].values, self.max_shard_size or SHARD_BYTES
        trainer = {
            "_target_": "nemo.lightning.pytorch.trainer.Trainer",
            "accelerator": "cpu",
            "devices": 1,
        }
        context = {
            "_target_": "nemo.lightning.io.pl.TrainerContext",
            "model": described,
            "trainer": trainer,
        }
        files = [
            *dist_writer.lay_out(
                state, f"{WEIGHTS}/", common={}, most_file_bytes=most, prefix=folder.PREFIX
            ),
            *side_files.lay_out(state.files, f"{CONTEXT}/{TOKENIZER}/"),
            OutputFile(f"{CONTEXT}/io.json", json_bytes(fiddle.graph(context))),
            OutputFile(f"{CONTEXT}/{MODEL_YAML}", yaml_bytes(described)),
        ]
        return Output(files, sidecar.NAME)

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        """A recipe's own model could have other settings, and pad the vocabulary with zeros."""
        return (
            f"model = nemo.lightning.io.load_context({destination!r}, 'model'); "
            "resume = nemo.lightning.AutoResume("
            f"restore_config=nemo.lightning.RestoreConfig(path={destination!r}))"
        )


def _within_top_folders(root: Location) -> Location:
    """`tar cf model.nemo model/` puts every member under that folder's name."""
    folder = root
    while not _MARKERS & set(entries := folder.names()):
        # macOS adds `._name` files to an archive, and a `__MACOSX` folder.
        inner = [
            n for n in entries if (folder / n).is_dir() and not n.startswith((".", "__MACOSX"))
        ]
        if len(inner) != 1:
            raise UsageError(
                f"{root} is no NeMo checkpoint: it has neither {CONFIG} nor {CONTEXT}/, "
                f"but {some(entries) or 'nothing'}. If it holds several, unpack it and name one."
            )
        folder /= inner[0]
    return folder


NEMO = NemoFolder()
