"""`params.json`, as Meta and Mistral write it. It leaves some settings to the makers' code."""

from weightferry.errors import RefusedError, show
from weightferry.mapping.settings import Carry, Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.unknown_settings import UnknownSettings
from weightferry.model import Architecture
from weightferry.model.features import Positive, Size
from weightferry.model.rope import Llama3Scaling, RopeScaling

NAME = "params.json"

FACTOR = "rope_scaling_factor"
_MISTRALS_KEY = "hidden_dim"  # Meta's code derives the feed-forward size, and Mistral's is told it
_CODE_FACTOR = 8.0  # what `use_scaled_rope` means in Meta's code
_LLAMA_3_2_FACTOR = 32.0  # what Meta's configs for transformers have instead, for these models:
_LLAMA_3_2_SIZES = ((2048, 16), (2048, 12), (3072, 28))  # the hidden size and the layers
_LLAMA_2_THETA, _LLAMA_3_THETA, _MISTRAL_THETA = 10_000.0, 500_000.0, 1_000_000.0
_LLAMA_3_VOCABULARY = 128_256
_FIRST_MISTRAL = (4096, 32, 4096)  # the hidden size, the layers and the window of 7B v0.1
# Llama 4, Llama 3.2 Vision, Meta's quantised releases, and Mistral's with latent attention.
_OF_OTHER_MODELS = (
    *("moe_args", "vision_args", "vision_model", "vision_num_cross_attention_layers"),
    *("quantization_args", "lora_args", "quantization", "quantization_config", "kv_lora_rank"),
)


def is_mistrals(values: Values) -> bool:
    return _MISTRALS_KEY in values


def llama_3_scaling(factor: float, high_freq_factor: float = 4.0) -> Llama3Scaling:
    """Meta's code and torchtitan fix its other values."""
    return Llama3Scaling(factor, 1.0, high_freq_factor, 8192)


def _read_experts(cfg: TypedConfig, features: Features) -> Values:
    if not (given := cfg.get("moe", Values)):
        return {}
    inner = TypedConfig(given, f"moe in {cfg.where}", cfg.findings)
    values = {key: inner.get(key, Size) for key in ("num_experts", "num_experts_per_tok")}
    for key in inner.unread():
        inner.object_to(key, inner.raw(key))
    return values | {"moe_intermediate_size": features["intermediate_size"]}


def _read_window(cfg: TypedConfig, features: Features) -> Values:
    """A list repeats over the layers, and has null for those that see every token."""
    kind = Size | list[Size | None]
    given = cfg.get("sliding_window", kind) or cfg.get("_sliding_window", kind)
    pattern = (given if isinstance(given, list) else [given]) or [None]
    if len(windows := set(pattern) - {None}) > 1:
        cfg.object_to("sliding_window", given)
    if not windows:
        return {}
    full = features.layers(lambda layer: pattern[layer % len(pattern)] is None)
    return {"sliding_window": max(windows), "full_attention_layers": full}


_TABLE = Table(
    Carry("dim", "hidden_size"),
    Carry("n_layers", "num_hidden_layers"),
    Carry("n_heads", "num_attention_heads"),
    Carry("n_kv_heads", "num_key_value_heads", default=lambda f: f["num_attention_heads"]),
    Carry("head_dim", default=lambda f: f["hidden_size"] // f["num_attention_heads"]),
    Carry("hidden_dim", "intermediate_size"),
    Carry("norm_eps", default=lambda f: 1e-5),
    Carry("tied_embeddings", "tie_word_embeddings"),
    Derived(_read_experts),
    Derived(_read_window),
    Switch("model_type", "transformer"),
    Switch("norm_type", "rmsnorm", "fused_rmsnorm"),
    Switch("causal", True),
    Switch("use_biases", False),
    Switch("llama_4_scaling"),
    UnknownSettings(lambda key, _: key == "ffn_dim_multiplier"),  # the tensors show what it gave
)


def read(cfg: TypedConfig, base: Architecture | None, of_tensors: Values) -> Architecture:
    """`of_tensors` has the features that the tensors show, for where no setting states them."""
    for key in _OF_OTHER_MODELS:
        if (value := cfg.raw(key)) not in (None, -1):
            raise RefusedError(
                f"{cfg.where} has {key} = {show(value)}. In this format weightferry reads only "
                "unquantised text models of Llama 1 to 3.3, Mistral and Mixtral. Convert the "
                "model's Hugging Face release instead."
            )
    if (size := cfg.get("vocab_size", int, -1)) != -1:  # Llama 1 and 2 leave it to the tokenizer
        of_tensors = of_tensors | {"vocab_size": size}

    def read_positions(cfg: TypedConfig, features: Features) -> Values:
        scaling = _scaling(cfg, features, base)
        theta = cfg.get("rope_theta", Positive)
        theta = theta or (base.rope_theta if base else _unstated_theta(cfg, features))
        length = stated_length(cfg) or _usual_length(cfg, features, theta, scaling)
        return {"rope_theta": theta, "rope_scaling": scaling, "max_position_embeddings": length}

    return Table(Derived(lambda *_: of_tensors), _TABLE, Derived(read_positions)).architecture(cfg)


def _scaling(cfg: TypedConfig, features: Features, base: Architecture | None) -> RopeScaling | None:
    factor, high = cfg.get(FACTOR, Positive), cfg.get("rope_high_freq_factor", Positive, 4.0)
    if not cfg.get("use_scaled_rope", bool) or "rope_scaling" in cfg.corrections.features:
        return None
    if factor:
        return llama_3_scaling(factor, high)
    if base and isinstance(base.rope_scaling, Llama3Scaling):
        cfg.findings.note(
            f"Took the factor of use_scaled_rope, {base.rope_scaling.factor:g}, from --base."
        )
        return base.rope_scaling
    in_code, in_config = f"{_CODE_FACTOR:g}", f"{_LLAMA_3_2_FACTOR:g}"
    if (features["hidden_size"], features["num_hidden_layers"]) in _LLAMA_3_2_SIZES:
        cfg.findings.refusals.append(
            f"{cfg.where} has use_scaled_rope and the size of a Llama 3.2, for which Meta has "
            "published two different scaling factors. For the one in Meta's own code, pass --set "
            f"{FACTOR}={in_code}. For the one in Meta's release for transformers, pass --set "
            f"{FACTOR}={in_config}."
        )
    else:
        cfg.findings.warn(
            "use_scaled_rope does not give a factor, so the RoPE scaling factor is taken to be "
            f"{in_code}, as in Meta's code and in Llama 3.1 and 3.3. transformers has {in_config} "
            f"for Llama 3.2. For that, pass --set {FACTOR}={in_config}.",
            about="rope_scaling",
        )
    return llama_3_scaling(_CODE_FACTOR, high)


def _unstated_theta(cfg: TypedConfig, features: Features) -> float:
    """Each release of the makers' code has a default of its own."""
    window = features["sliding_window"]
    if not cfg.has_key(_MISTRALS_KEY):
        choices = {_LLAMA_2_THETA: "Llama 1 and 2", _LLAMA_3_THETA: "Llama 3"}
        if cfg.get("use_scaled_rope", bool) or features["vocab_size"] >= _LLAMA_3_VOCABULARY:
            del choices[_LLAMA_2_THETA]
        elif cfg.get("vocab_size", int, -1) in (-1, 32_000):
            del choices[_LLAMA_3_THETA]
    else:
        choices = {_LLAMA_2_THETA: "Mistral 7B v0.1", _MISTRAL_THETA: "mistral-inference"}
        if (features["hidden_size"], features["num_hidden_layers"], window) == _FIRST_MISTRAL:
            del choices[_MISTRAL_THETA]
        elif not window:  # every release of its code agrees on a model without one
            del choices[_LLAMA_2_THETA]

    theta, origin = next(iter(choices.items()))
    if len(choices) == 1:
        cfg.findings.warn(
            f"{NAME} has no rope_theta. It is taken to be {theta:,.0f}, as in {origin}.",
            about="rope_theta",
        )
    else:
        ways = (f"For that of {who}, pass --set rope_theta={n:.0f}." for n, who in choices.items())
        cfg.findings.refusals.append(
            f"{cfg.where} has no rope_theta, and the default depends on the release. "
            f"{' '.join(ways)}"
        )
    return theta


def stated_length(cfg: TypedConfig) -> int | None:
    """In Meta's code, `max_seq_len` is only the size of a cache."""
    length: int | None = cfg.get("max_position_embeddings", Size)
    return length or (cfg.get("max_seq_len", Size) if cfg.has_key(_MISTRALS_KEY) else None)


def _usual_length(
    cfg: TypedConfig, features: Features, theta: float, scaling: RopeScaling | None
) -> int:
    """The context length of the released models that have such settings."""
    if scaling:
        return 131_072
    if cfg.has_key(_MISTRALS_KEY):
        return 32_768
    if theta > _LLAMA_2_THETA:
        return 8192 if theta == _LLAMA_3_THETA else 16_384  # Llama 3, or else Code Llama
    return 2048 if features["norm_eps"] < 1e-5 else 4096  # Llama 1, or else Llama 2
