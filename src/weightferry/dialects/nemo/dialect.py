"""Reads a NeMo 2 state dict into a model, and writes one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from weightferry.containers.documents import Document
from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.dialects.megatron import names, padding, tensors
from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.launch import output_limits
from weightferry.dialects.megatron.settings import arguments, config_writer, model_config
from weightferry.dialects.nemo import adapter, classes, departures, model_yaml, vision
from weightferry.dialects.nemo.model_yaml import MODEL_YAML, RULES
from weightferry.errors import UsageError, show
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.adapter import Adapter
from weightferry.model.run import Padding, Run
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.side_files.tokenizer_config import own_class, portable, portable_with_record
from weightferry.state_dict import ConfigFile, StateDict

TOKENIZER = "nemo_tokenizer"  # the folder beside model.yaml

_TOKENIZERS = "nemo.collections.common.tokenizers."


@dataclass(frozen=True, kw_only=True)
class Nemo(Dialect):
    """Megatron's tensors, under a `model.yaml` that names the classes to build."""

    name: ClassVar = "nemo"
    pads_vocabulary: ClassVar = True

    # Whether NeMo has trained a source. Finding out opens a file, and few classes need to know.
    was_trained: Callable[[], bool] = lambda: False

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        document, where = file = state.configs[MODEL_YAML]
        cls, cfg, a = model_yaml.read(file, options, findings, vocab_size=1)
        departures.report(cls, a, cfg, self.was_trained)
        if a.post_norms:
            post_norms.report_on_source(a, findings, self.was_trained())
        if a.vision and not options.text_only:
            tower = TypedConfig(document["config"][vision.TOWER], where)
            departures.report_tower(tower, findings, trained=self.was_trained())
        layout = arguments.layout(TypedConfig(document["config"], where))
        run = Run(
            parallelism=layout.sizes(experts=a.num_experts > 0),
            padding=_padding(cls, a, cfg, layout.tp),
            uncertain_length=classes.uncertain_length(cfg),
        )
        model = tensors.read(state, a, findings, RULES)
        return replace(model, family=cls.family, run=run)

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        cls, _, architecture = model_yaml.read(state.configs[MODEL_YAML], options, findings)
        return Model(architecture, {}, family=cls.family)

    def read_adapter(
        self, state: StateDict, base: Model | None, options: ReadOptions, findings: Findings
    ) -> Adapter:
        return adapter.read(state, base, options, findings)

    def read_back(self, model: Model) -> Architecture:
        ours = model.architecture
        cls, held = classes.choose(ours.replace(vision=None), model.family)
        if cls.family is None:
            # NeMo has no preset for this class, so a recipe pads the tokenizer's size, with zeros.
            held = held.replace(vocab_size=padding.rows_for_any_tp(ours))
        has_tower = ours.vision and cls is classes.LLAMA4
        return held.replace(vision=vision.held(ours.vision)) if has_tower else held

    def raise_objections(self, model: Model, findings: Findings) -> None:
        a = model.architecture
        output_limits.object_to_latent_norms(model, findings)
        if a.rope_scaling and classes.LLAMA4.admits(a):
            findings.object_to(
                "rope_scaling",
                "NeMo's Llama 4 records RoPE scaling but never applies it, and no stock config "
                "can.\nIn NeMo this model would compute something else, more so on longer input.",
            )
        if name := own_class(Tokenizer(portable(model.files, Findings(), model.hf_config))):
            findings.object_to(
                "trust_remote_code",
                f"The tokenizer is {show(name)}, from Python files of the source. NeMo can load "
                "the output only if that tells it to run those files, so read them first.",
            )

    def write(self, model: Model, findings: Findings) -> StateDict:
        a = model.architecture
        model = replace(model, files=portable_with_record(model.files, findings, model.hf_config))
        text = vision.TEXT_PREFIX if a.vision else ""
        return StateDict(
            configs={MODEL_YAML: ConfigFile(_described(model))},
            tensors={
                name if name.startswith(vision.PREFIXES) else text + name: tensor
                for name, tensor in tensors.write(model, RULES).items()
            },
            unstacked=(text + names.DECODER,) if a.dense_layers else (),
            files=model.files,
        )


def _described(model: Model) -> Document:
    """The model as `model.yaml` has it. Nothing in it is text from the source."""
    a = model.architecture
    cls = classes.choose(a.replace(vision=None), model.family)[0]
    config = cls.write(a, config_writer.written(a, model.dtype, model_config.NEMO_TABLE)) | {
        "_target_": cls.config_path,
        # The largest that the rows are a multiple of, as NeMo's importers choose it.
        "make_vocab_size_divisible_by": min(padding.MULTIPLE, a.vocab_size & -a.vocab_size),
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


def _padding(cls: classes.NemoClass, a: Architecture, cfg: TypedConfig, tp: int) -> Padding:
    """We pad a plain GPTConfig for every tensor parallel size, and a run keeps those rows."""
    found, heads = model_config.padding(cfg, tp), a.num_attention_heads
    if cls.family:
        return found
    multiples = (padding.MULTIPLE * size for size in range(1, heads + 1) if heads % size == 0)
    return found._replace(multiples=(*found.multiples, *multiples))
