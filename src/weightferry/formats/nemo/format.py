"""Reads NeMo 1 and 2, and writes NeMo 2."""

from msgspec.structs import replace

from weightferry.containers import tar
from weightferry.containers.documents import json_bytes, read_yaml, yaml_bytes
from weightferry.errors import UsageError, some
from weightferry.formats import side_files, sidecar
from weightferry.formats.interface import Format, Output, ReadOptions, Source, WriteOptions
from weightferry.formats.megatron import (
    config_writer,
    global_keys,
    names,
    output_limits,
    padding,
)
from weightferry.formats.nemo import archive, classes, fiddle, folder, vision
from weightferry.formats.nemo.folder import CONTEXT, TOKENIZER, WEIGHTS
from weightferry.formats.tokenizer import Tokenizer
from weightferry.formats.tokenizer_config import own_class
from weightferry.model import Architecture, Findings, Model
from weightferry.model.settings import Values
from weightferry.model.stated import show
from weightferry.plan import OutputFile
from weightferry.storage import Location

_TOKENIZERS = "nemo.collections.common.tokenizers."
_MARKERS = {CONTEXT, WEIGHTS, archive.CONFIG}


class Nemo(Format):
    pads_vocabulary = True
    write_options = frozenset({"max_shard_size"})
    config_name = "model.yaml"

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
        read = archive.read if (location / archive.CONFIG).is_file() else folder.read
        return read(location, options, findings)

    def read_config(self, file: Location, options: ReadOptions, findings: Findings) -> Model:
        read = folder.read_config if "config" in read_yaml(file) else archive.read_config
        return read(file, options, findings)

    def read_back(self, model: Model, options: WriteOptions) -> Architecture:
        ours = model.architecture
        cls, held = classes.choose(replace(ours, vision=None), model.family)
        if cls.family is None:
            # NeMo has no preset for this class, so a recipe pads the tokenizer's size, with zeros.
            held = replace(held, vocab_size=padding.rows_for_any_tp(ours))
        has_tower = ours.vision and cls is classes.LLAMA4
        return replace(held, vision=vision.held(ours.vision)) if ours.vision and has_tower else held

    def raise_objections(self, model: Model, findings: Findings) -> None:
        a = model.architecture
        output_limits.object_to_latent_norms(model, findings)
        if a.rope_scaling and classes.LLAMA4.admits(a):
            findings.object_to(
                "rope_scaling",
                "NeMo's Llama 4 records RoPE scaling but never applies it, and no stock config "
                "can.\nIn NeMo this model would compute something else, more so on longer input.",
            )
        if name := own_class(Tokenizer(model.files)):
            findings.object_to(
                "trust_remote_code",
                f"The tokenizer is {show(name)}, from Python files of the source. NeMo can load "
                "the output only if that tells it to run those files, so read them first.",
            )

    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        a = model.architecture
        tensors = names.assembled_tensors(model, [*names.RULES, *vision.RULES])
        text = vision.TEXT_PREFIX if a.vision else ""
        tensors = {n if n.startswith("vision_") else text + n: t for n, t in tensors.items()}
        described = _describe(model)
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
            *global_keys.lay_out(
                tensors,
                f"{WEIGHTS}/",
                common={},
                per_layer=[text + names.DECODER] if a.dense_layers else [],
                most_file_bytes=options.shard_bytes,
                prefix=folder.PREFIX,
            ),
            *side_files.lay_out(model.files, f"{CONTEXT}/{TOKENIZER}/"),
            OutputFile(f"{CONTEXT}/io.json", json_bytes(fiddle.graph(context))),
            OutputFile(f"{CONTEXT}/model.yaml", yaml_bytes(described)),
        ]
        return Output(files, _how_to_load(destination), sidecar.NAME)


def _how_to_load(folder: str) -> str:
    """A recipe's own model could have other settings, and pad the vocabulary with zeros."""
    return (
        f"model = nemo.lightning.io.load_context({folder!r}, 'model'); "
        "resume = nemo.lightning.AutoResume("
        f"restore_config=nemo.lightning.RestoreConfig(path={folder!r}))"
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
                f"{root} is no NeMo checkpoint: it has neither {archive.CONFIG} nor {CONTEXT}/, "
                f"but {some(entries) or 'nothing'}. If it holds several, unpack it and name one."
            )
        folder /= inner[0]
    return folder


def _describe(model: Model) -> Values:
    """The model as `model.yaml` has it. Nothing in it is text from the source."""
    a = model.architecture
    cls = classes.choose(replace(a, vision=None), model.family)[0]
    config = cls.write(a, config_writer.written(a, model.dtype)) | {
        "_target_": cls.config_path,
        # The largest that the rows are a multiple of, as NeMo's importers choose it.
        "make_vocab_size_divisible_by": min(128, a.vocab_size & -a.vocab_size),
    }
    return {
        "_target_": vision.OMNI_MODEL if a.vision else cls.model_path,
        "config": vision.omni_config(a, config) if a.vision else config,
        "tokenizer": _tokenizer(model),
    }


def _tokenizer(model: Model) -> Values:
    if "tokenizer_config.json" in model.files:
        target = _TOKENIZERS + "huggingface.auto_tokenizer.AutoTokenizer"
        # The user has accepted this, or the run has stopped by now.
        trust = {"trust_remote_code": True} if own_class(Tokenizer(model.files)) else {}
        return {"_target_": target, "pretrained_model_name": TOKENIZER} | trust
    if "tokenizer.model" in model.files:
        target = _TOKENIZERS + "sentencepiece_tokenizer.SentencePieceTokenizer"
        return {"_target_": target, "model_path": f"{TOKENIZER}/tokenizer.model"}
    raise UsageError(
        "NeMo cannot load a model without a tokenizer, and the source has none that it reads. "
        "Pass --tokenizer DIR or --tokenizer hf://org/name."
    )


NEMO = Nemo()
