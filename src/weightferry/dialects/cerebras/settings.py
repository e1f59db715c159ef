"""The `model` section as features and back. All decoders are one class, with GPT-2's defaults."""

import math

from msgspec.structs import replace

from weightferry.dialects.cerebras import fields, mup
from weightferry.dialects.cerebras.fields import KEY_VALUE_HEADS, ROPE_ARGUMENT
from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import DamagedError, RefusedError, UsageError, show
from weightferry.mapping.settings import Carry, Derived, Features, Spelling, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Positive, Size
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

# The Model Zoo's names for the models that we write. They differ in nothing but the name.
FAMILIES = ("llama", "mistral", "mixtral", "gemma2", "gpt2")
_SAME_CLASS = {*FAMILIES, "llamamodel", "gpt2lmheadmodel", "gpt3", "bloom", "btlm", "jais"}
_SAME_CLASS |= {"mpt", "santacoder", "starcoder"}

_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_PLAIN = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "relu": "relu"}
_PLAIN |= {"silu": "silu", "swish": "silu", "squared_relu": "relu2"}
_MULTI_QUERY, _MULTI_HEAD = "multiquery_attention", "aiayn_attention"
_WINDOW, _ALTERNATE = "attention_sliding_window_length", "sliding_window_every_other_decoder_layer"
_PATTERN, _WINDOW_FIRST = f"{_ALTERNATE}_pattern", "sliding_window_first"
_WIDER_WINDOW = Release(2, 2)  # its length leaves out the current token
_SCALING, _LENGTH = "pos_scaling_type", "original_max_position_embeddings"
_LLAMA3_DEFAULTS: Values = {_LENGTH: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _word(cfg: TypedConfig, key: str, *choices: str) -> str:
    """The first choice is the default. A null is not: it turns the thing off."""
    word = cfg.get(key, str, "none" if cfg.has_key(key) else choices[0]).lower()
    if word not in choices:
        cfg.object_to(key, cfg.raw(key))
    return word


def _read_heads(cfg: TypedConfig, features: Features) -> Values:
    heads = features["num_attention_heads"]
    grouped = _word(cfg, "attention_module", _MULTI_HEAD, _MULTI_QUERY) == _MULTI_QUERY
    groups = cfg.get(KEY_VALUE_HEADS, Size, 1)
    inner = cfg.get("attention_inner_dim", Size, features["hidden_size"])
    if inner % heads:
        raise DamagedError(
            cfg.where,
            f"num_heads ({heads}) does not divide the width of attention ({inner})",
            "Correct it with --set num_heads=N.",
        )
    return {"num_key_value_heads": groups if grouped else heads, "head_dim": inner // heads}


def _write_heads(a: Architecture) -> Values:
    values: Values = {}
    if a.num_key_value_heads != a.num_attention_heads:
        values = {"attention_module": _MULTI_QUERY, KEY_VALUE_HEADS: a.num_key_value_heads}
    if (inner := a.num_attention_heads * a.head_dim) != a.hidden_size:
        values["attention_inner_dim"] = inner
    return values


def _read_window(cfg: TypedConfig, features: Features) -> Values:
    window = cfg.get(_WINDOW, Size)
    first_full = int(cfg.get(_PATTERN, str, "").lower() == _WINDOW_FIRST)
    alternates = cfg.get(_ALTERNATE, bool) and window
    full = features.layers(lambda layer: alternates and layer % 2 == first_full)
    return {"sliding_window": window, "full_attention_layers": full}


def _write_window(a: Architecture) -> Values:
    if not a.sliding_window or len(a.full_attention_layers) == a.num_hidden_layers:
        return {}
    values: Values = {_WINDOW: a.sliding_window}
    if a.full_attention_layers:
        values[_ALTERNATE] = True
        if 0 not in a.full_attention_layers:
            values[_PATTERN] = _WINDOW_FIRST
    return values


def _read_positions(cfg: TypedConfig, features: Features) -> Values:
    if _word(cfg, "position_embedding_type", "learned", "rotary") == "learned":
        return {"positions": "learned"}
    rotated, head_dim = cfg.get("rotary_dim", Size, features["head_dim"]), features["head_dim"]
    if rotated > head_dim:
        raise DamagedError(
            cfg.where,
            f"rotary_dim is {rotated}, but a head has only {head_dim} rows",
            "Correct it with --set rotary_dim=N.",
        )
    fraction = rotated / head_dim
    if int(head_dim * fraction) < rotated:
        fraction = math.nextafter(fraction, 1)
    return {
        "partial_rotary_factor": fraction,
        "rope_theta": cfg.get("rope_theta", Positive, 10000.0),
        "rope_scaling": None if "rope_scaling" in cfg.corrections.features else _read_scaling(cfg),
    }


def _read_scaling(cfg: TypedConfig) -> RopeScaling | None:
    def arguments(*names: str) -> Values:
        given = {name: cfg.raw(ROPE_ARGUMENT + name) for name in names}
        return {name: value for name, value in given.items() if value is not None}

    factor = cfg.get("pos_scaling_factor", Positive, 1.0)
    kind = _SCALING in cfg and _word(cfg, _SCALING, "linear", "llama3", "yarn")
    if kind == "llama3":
        values = _LLAMA3_DEFAULTS | arguments(*_LLAMA3_DEFAULTS)
    elif kind == "yarn":
        values = arguments(_LENGTH, "beta_fast", "beta_slow", "truncate")
        slope = cfg.get(ROPE_ARGUMENT + "mscale_a", float, 0.1)
        intercept = cfg.get(ROPE_ARGUMENT + "mscale_b", float, 1.0)
        if factor > 1 and (slope, intercept) != (0.1, 1.0):
            values["attention_factor"] = slope * math.log(factor) + intercept
    else:
        return None if factor == 1 else LinearScaling(factor)
    values |= {"rope_type": kind, "factor": factor}
    scaling: RopeScaling = cfg.typed(ROPE_ARGUMENT[:-1], values, RopeScaling)
    return scaling


def _write_positions(a: Architecture) -> Values:
    if a.positions == "learned":
        return {"position_embedding_type": "learned"}
    scaling, arguments = a.rope_scaling, dict[str, object]()
    values: Values = {
        "position_embedding_type": "rotary",
        "rotary_dim": a.rotary_dim or a.head_dim,
        "rope_theta": a.rope_theta,
        "pos_scaling_factor": scaling.factor if scaling else 1.0,
    }
    if isinstance(scaling, Llama3Scaling):
        values[_SCALING] = "llama3"
        arguments = {name: getattr(scaling, name) for name in _LLAMA3_DEFAULTS}
    elif isinstance(scaling, YarnScaling):
        values[_SCALING] = "yarn"
        usual = YarnScaling(scaling.factor, 0)
        arguments = {
            name: value
            for name in (_LENGTH, "beta_fast", "beta_slow", "truncate")
            if (value := getattr(scaling, name)) != getattr(usual, name)
        }
        if scaling.amplitude != scaling.gain(1.0):
            arguments |= {"mscale_a": 0.0, "mscale_b": scaling.amplitude}
    return values | {ROPE_ARGUMENT + name: value for name, value in arguments.items()}


def _read_activation(cfg: TypedConfig, features: Features) -> Values:
    word = _word(cfg, "nonlinearity", *_PLAIN, *_GATED)
    if word not in _PLAIN | _GATED:  # objected to, but the weights must still fit
        word = "swiglu" if "glu" in word else "gelu"
    return {"hidden_act": (_PLAIN | _GATED)[word], "gated_mlp": word in _GATED}


def _write_activation(a: Architecture) -> Values:
    words = _GATED if a.gated_mlp else _PLAIN
    nearest = a.hidden_act.removesuffix("_tanh").removesuffix("2")
    act = a.hidden_act if a.hidden_act in words.values() else nearest
    # Any word does for an activation that has none, since reading it back shows the loss.
    return {"nonlinearity": min(words, key=lambda word: words[word] != act)}


def _read_experts(cfg: TypedConfig, features: Features) -> Values:
    count, chosen = cfg.get("moe.num_experts", Count, 0), cfg.get("moe.top_k", Count, 1)
    normed = cfg.get("moe.expert_weighting_normalization", bool, True)
    if count <= 1:
        return {}
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": features["intermediate_size"],
        "norm_topk_prob": normed,
    }


def _write_experts(a: Architecture) -> Values:
    if not a.num_experts:
        return {}
    return {
        "filter_size": a.moe_intermediate_size,
        "use_ffn_bias": False,
        "moe.num_experts": a.num_experts,
        "moe.top_k": a.num_experts_per_tok,
        "moe.expert_weighting_normalization": a.norm_topk_prob,
        "moe.moe_implementation": "optimized",  # the one whose tensor names we write
    }


def _optional(key: str, feature: str, kind: object) -> Derived:
    """Written only where it is on, as most releases lack it."""
    return Derived(
        lambda cfg, _: {feature: value} if (value := cfg.get(key, kind)) else {},
        lambda a: {key: value} if (value := getattr(a, feature)) else {},
    )


TABLE = Table(
    Carry("vocab_size", default=lambda f: 50257),
    Carry("hidden_size", default=lambda f: 768),
    Carry("num_hidden_layers", default=lambda f: 12),
    Carry("max_position_embeddings", default=lambda f: 1024),
    Carry("share_embedding_weights", "tie_word_embeddings", default=lambda f: True),
    Carry("num_heads", "num_attention_heads", default=lambda f: 12),
    Derived(_read_heads, _write_heads),
    Carry("use_projection_bias_in_attention", "qkv_bias", default=lambda f: True),
    Carry("use_ffn_bias_in_attention", "attention_out_bias", default=lambda f: True),
    Derived(_read_window, _write_window),
    Derived(_read_positions, _write_positions),
    Carry("use_rms_norm", "norm", lambda f: "layer", Spelling(bool, {True: "rms", False: "layer"})),
    Carry("norm_type", "norm", spelling=Spelling(str, {"rmsnorm": "rms", "layernorm": "layer"})),
    Carry("layer_norm_epsilon", "norm_eps", default=lambda f: 1e-5),
    Carry("filter_size", "intermediate_size", default=lambda f: 3072),
    Derived(_read_activation, _write_activation),
    Carry("use_ffn_bias", "mlp_bias", default=lambda f: True),
    Derived(_read_experts, _write_experts),
    _optional("norm_first_sandwich", "post_norms", bool),
    _optional("attention_logit_softcapping", "attn_logit_softcapping", float),
    _optional("final_logit_softcapping", "final_logit_softcapping", float),
    Derived(mup.read),
    *(Switch(key, *harmless) for key, harmless in fields.SWITCHES.items()),
)


def read(cfg: TypedConfig, release: Release) -> Architecture:
    if (name := cfg.get("name", str, "llama")).lower() not in _SAME_CLASS:
        raise RefusedError(
            f"{cfg.where} describes the model {show(name)}, which is not supported. "
            f"The Cerebras models are {', '.join(FAMILIES)}."
        )
    a = TABLE.architecture(cfg)
    corrected = "sliding_window" in cfg.corrections.features
    if release == _WIDER_WINDOW and a.sliding_window and not corrected:
        return replace(a, sliding_window=a.sliding_window + 1)
    return a


def default_rotary_dim(cfg: TypedConfig, oldest: Release, newest: Release) -> Values:
    """What an absent `rotary_dim` means to a release between these two."""
    if "rotary_dim" in cfg or cfg.get("position_embedding_type", str, "").lower() != "rotary":
        return {}
    if "partial_rotary_factor" in cfg.corrections.features:
        return {}
    whole = cfg.get("hidden_size", Size, 768) // cfg.get("num_heads", Size, 12)
    if oldest < (2, 2) <= newest:
        raise UsageError(
            f"{cfg.where} has no rotary_dim. That means {whole} up to release 2.1 and "
            f"{whole // 4} from 2.2 on, and nothing tells the release. Name it with --from cs-X.Y."
        )
    return {"rotary_dim": whole if oldest < (2, 2) else whole // 4}


def write(a: Architecture, release: Release, source: TypedConfig) -> Values:
    """The fields of the function that this release has. What it lacks shows on reading them."""
    if a.hidden_size % a.num_attention_heads:
        raise RefusedError(
            f"Cerebras needs hidden_size ({a.hidden_size}) to be a multiple of "
            f"num_attention_heads ({a.num_attention_heads}), so choose another target."
        )
    wanted = TABLE.write(a) | mup.write(a, release, source)
    values = {key: value for key, value in wanted.items() if fields.accepts(release, key)}
    if release == _WIDER_WINDOW and _WINDOW in values:
        values[_WINDOW] -= 1
    # Half of a setting would be read as another setting.
    lost = wanted.keys() - values.keys()
    if _SCALING in lost:
        values.pop("pos_scaling_factor", None)
    if KEY_VALUE_HEADS in lost and a.num_key_value_heads > 1:
        del values["attention_module"]
    if "attention_inner_dim" in lost and "rotary_dim" in values:
        values["rotary_dim"] = a.hidden_size // a.num_attention_heads // 2 * 2
    if values["nonlinearity"] == "squared_relu" and release < (2, 3):
        values["nonlinearity"] = "relu"
    return values
