"""NeMo's model classes. Their configs have megatron-core's fields; some add behaviour in code."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weightferry.dialects.common.gemma_settings import SCALED_EMBEDDING, read_gemma2_attention
from weightferry.dialects.megatron.settings import model_config
from weightferry.dialects.megatron.settings.common import within_plain_length
from weightferry.mapping.settings import Derived, Features, Setting, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.edits import closest
from weightferry.model.features import Size
from weightferry.model.rope import Llama3Scaling, YarnScaling
from weightferry.model.run import UncertainLength

_PACKAGE = "nemo.collections.llm.gpt.model."

# Fields that the megatron-core of some NeMo release lacks, or that NeMo never hands to it.
_IGNORED = re.compile(
    "yarn_|no_rope_freq|window_attn_skip_freq|moe_shared_expert_gate|qk_l2_norm|rope_scaling"
)

_TANH_GELU = model_config.unfused("nemo.collections.llm.fn.activation.openai_gelu")

# Gemma 2's attention applies this cap. The table refuses it, as megatron-core's own does not.
_GEMMA2_CAP = "gemma2_attn_logit_softcapping"
_PLAIN_MODELS = (
    "base.GPTModel",
    "deepseek.DeepSeekModel",
    "llama.LlamaModel",
    "llama.MLPerfLoRALlamaModel",
    "llama_nemotron.LlamaNemotronModel",
    "mistral.MistralModel",
    "mixtral.MixtralModel",
    "phi3mini.Phi3Model",
    "qwen2.Qwen2Model",
    "qwen3.Qwen3Model",
)


def _like_llama(a: Architecture) -> bool:
    """NeMo's exporters assume this much of every dense family."""
    usual = (a.positions, a.partial_rotary_factor, a.norm, a.gated_mlp) == ("rope", 1, "rms", True)
    return usual and not a.num_experts and not a.latent_attention


@dataclass(frozen=True)
class NemoClass:
    """One of NeMo's model classes with its config class, and what their code adds to the fields."""

    family: str | None  # of Hugging Face
    model: str  # with its module
    config: str  # in the same module
    reads: str  # matches the names of this config and its presets
    admits: Callable[[Architecture], bool] = _like_llama
    own: Sequence[Setting] = ()
    default_length: int = 4096
    mixes_layers: bool = False  # whether its layer spec can have dense layers among the experts
    layer_spec: str = ""  # its own, beside megatron-core's

    @property
    def model_path(self) -> str:
        return _PACKAGE + self.model

    @property
    def config_path(self) -> str:
        return f"{self.model_path.rpartition('.')[0]}.{self.config}"

    def runs_as(self, model_path: str) -> bool:
        """Whether this model class computes the config as its own does. Only Gemma's add code."""
        model = model_path.removeprefix(_PACKAGE)
        return model == self.model or {model, self.model} <= set(_PLAIN_MODELS)

    def write(self, a: Architecture, values: Values) -> Values:
        """The config's fields, from those of megatron-core's in `values`."""
        kept = {key: value for key, value in values.items() if not _IGNORED.match(key)}
        if kept["position_embedding_type"] == "yarn":
            kept["position_embedding_type"] = "rope"
        if a.num_experts:  # up to megatron-core 0.14, such a model has biases only on QKV
            kept["add_bias_linear"] = False
        if not self.mixes_layers and a.num_experts:
            kept["moe_layer_freq"] = 1
        return kept | Table(model_config.tanh_gelu(_TANH_GELU), *self.own).write(a)

    def read(self, cfg: TypedConfig, vocab_size: int) -> Architecture:
        length = Derived(self._read_length)
        table = Table(model_config.NEMO_TABLE, length, *self.own)
        return table.architecture(cfg, vocab_size=vocab_size)

    def _read_length(self, cfg: TypedConfig, features: Features) -> Values:
        key = _length_key(cfg)
        return {"max_position_embeddings": cfg.get(key, Size) if key else self.default_length}


def uncertain_length(cfg: TypedConfig) -> UncertainLength:
    key = _length_key(cfg)
    origin = f"NeMo's {key}" if key else "the family's default"
    return UncertainLength(origin, trained=cfg.get("seq_length", Size, 0))


def _length_key(cfg: TypedConfig) -> str | None:
    # With latent attention, max_position_embeddings is the length that YaRN extends.
    keys = ["max_position_embeddings"] * (not cfg.raw("multi_latent_attention")) + ["seq_length"]
    return next((key for key in keys if key in cfg), None)


def _write_llama3(a: Architecture) -> Values:
    scaling = a.rope_scaling
    assert isinstance(scaling, Llama3Scaling)
    return {
        "scale_factor": scaling.factor,
        "low_freq_factor": scaling.low_freq_factor,
        "high_freq_factor": scaling.high_freq_factor,
        "old_context_len": scaling.original_max_position_embeddings,
    }


def _read_llama4(cfg: TypedConfig, features: Features) -> Values:
    every = cfg.get("nope_layer_interval", Size)
    plain = features.layers(lambda i: every and (i + 1) % every == 0)
    return {
        "layers_without_rope": plain,
        "qk_l2_norm_layers": tuple(i for i in features["qk_l2_norm_layers"] if i not in plain),
        # The original model's, which NeMo departs from only beyond one chunk.
        "attention_chunk_size": cfg.get("attention_chunk_size", Size),
        "attn_temperature_floor": 8192,
    }


def _write_llama4(a: Architecture) -> Values:
    scaling = a.rope_scaling if isinstance(a.rope_scaling, Llama3Scaling) else None
    return {
        "nope_layer_interval": a.layers_without_rope[0] + 1 if a.layers_without_rope else None,
        "qk_l2_norm": bool(a.qk_l2_norm_layers),
        "attention_chunk_size": a.attention_chunk_size or a.max_position_embeddings,
        "rope_scaling": scaling is not None,
        "rope_scaling_factor": scaling.factor if scaling else 8.0,
    }


def _read_mistral_window(cfg: TypedConfig, features: Features) -> Values:
    """NeMo's importer puts the window, not one less, in both fields. No run sees the difference."""
    window = features["sliding_window"]
    imported = window and cfg.raw("seq_length") == window - 1
    return {"sliding_window": window - 1} if imported else {}


def _read_gemma2(cfg: TypedConfig, features: Features) -> Values:
    window = features["sliding_window"]
    return {
        "post_norms": True,
        "attn_logit_softcapping": cfg.get(_GEMMA2_CAP, float) or None,
        "final_logit_softcapping": cfg.get("final_logit_softcapping", float) or None,
        # The original model's windows. NeMo's are one longer, and in the other layers.
        "sliding_window": window and window - 1,
        **read_gemma2_attention(cfg, features),
    }


def _write_deepseek(a: Architecture) -> Values:
    # megatron-core's default. This class has None, on which prediction layers fail to train.
    values: Values = {"mtp_loss_scaling_factor": 0.1}
    if isinstance(a.rope_scaling, YarnScaling):  # its name before megatron-core 0.14
        values["max_position_embeddings"] = a.rope_scaling.original_max_position_embeddings
    return values


def _sparse(a: Architecture) -> bool:
    return a.num_experts > 0 and not a.latent_attention


def _never(a: Architecture) -> bool:
    """For a class that is only read."""
    return False


_BOTH_LENGTHS = Derived(writer=lambda a: {"max_position_embeddings": a.max_position_embeddings})

LLAMA4 = NemoClass(
    "llama4_text",
    "llama.LlamaModel",
    "Llama4Config",
    reads="Llama4",
    admits=lambda a: _sparse(a) and a.router_scales_input,
    own=[Derived(_read_llama4, _write_llama4)],
    mixes_layers=True,
    layer_spec="get_llama4_layer_spec",
)

GEMMA2 = NemoClass(
    "gemma2",
    "gemma2.Gemma2Model",
    "Gemma2Config",
    reads="Gemma2Config",
    admits=_never,
    own=[SCALED_EMBEDDING, Derived(_read_gemma2)],
    default_length=8192,
    layer_spec="gemma2_layer_spec",
)

# Reading takes the first whose name matches; writing, the first of those that fit equally.
CLASSES = (
    LLAMA4,
    NemoClass(
        "llama",
        "llama.LlamaModel",
        "Llama31Config",
        reads="Llama3[12]Config|Llama31Nemotron(Nano8B|70B)Config",
        admits=lambda a: isinstance(a.rope_scaling, Llama3Scaling) and _like_llama(a),
        own=[Derived(writer=_write_llama3)],
    ),
    NemoClass(
        "llama", "llama.LlamaModel", "LlamaConfig", reads=r"(Code|MLPerfLoRA)?Llama\d*Config"
    ),
    NemoClass(
        "mistral",
        "mistral.MistralModel",
        "MistralConfig7B",
        reads="Mistral",
        own=[Derived(_read_mistral_window)],
        default_length=131072,
    ),
    NemoClass(
        "mixtral",
        "mixtral.MixtralModel",
        "MixtralConfig",
        reads="Mixtral",
        admits=_sparse,
        own=[_BOTH_LENGTHS],
    ),
    NemoClass("qwen2", "qwen2.Qwen2Model", "Qwen2Config", reads="Qwen2"),
    NemoClass(
        "qwen3_moe",
        "qwen3.Qwen3Model",
        "Qwen3MoEConfig",
        reads=r"Qwen3(MoE|Config\d+B_A)",
        admits=lambda a: _sparse(a) and a.qk_norm,
        own=[_BOTH_LENGTHS],
    ),
    NemoClass("qwen3", "qwen3.Qwen3Model", "Qwen3Config", reads="Qwen3", own=[_BOTH_LENGTHS]),
    NemoClass(
        "gemma",
        "gemma.GemmaModel",
        "GemmaConfig",
        reads="(Code)?GemmaConfig",
        own=[SCALED_EMBEDDING],
    ),
    NemoClass(
        "deepseek_v3",
        "deepseek.DeepSeekModel",
        "DeepSeekV3Config",
        reads="DeepSeek",
        admits=lambda a: a.latent_attention and a.num_experts > 0,
        own=[Derived(writer=_write_deepseek)],
        mixes_layers=True,
    ),
    GEMMA2,
    NemoClass("phi3", "phi3mini.Phi3Model", "Phi3Config", reads="Phi3Config", admits=_never),
    NemoClass(None, "base.GPTModel", "GPTConfig", reads="GPTConfig", admits=lambda a: True),
)


def named(config_path: str) -> NemoClass | None:
    """A class outside NeMo's package may have any code, whatever it is called."""
    name = config_path.rpartition(".")[2] if config_path.startswith(_PACKAGE) else ""
    return next((cls for cls in CLASSES if re.match(cls.reads, name)), None)


def respelt(config: Values) -> Values:
    """A config with other names for the fields that mean more in its class than in the table."""
    if named(str(config.get("_target_"))) is not GEMMA2:
        return config
    return {_GEMMA2_CAP if key == "attn_logit_softcapping" else key: config[key] for key in config}


def choose(a: Architecture, family: str | None) -> tuple[NemoClass, Architecture]:
    """The class that loses least, and the language model as that class holds it."""
    classes, held = {}, {}
    for cls in CLASSES:
        if cls.admits(a) and (key := cls.family or "") not in held:
            short = within_plain_length(a)
            cfg = TypedConfig(cls.write(short, model_config.NEMO_TABLE.write(short)), "the output")
            classes[key], held[key] = cls, within_plain_length(cls.read(cfg, a.vocab_size))
    best = closest(a, held, family)
    return classes[best], held[best]
