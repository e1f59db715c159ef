"""Tiny random models, built and saved by transformers itself."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

IDS = [3, 41, 7, 90, 12, 12, 65, 8, 77, 30, 5, 99, 18, 54, 2, 61]

# No two sizes are equal, so that a swapped pair cannot pass.
SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-4,
    "rope_theta": 5000.0,
    "bos_token_id": 1,
    "eos_token_id": [2, 5],
    "pad_token_id": None,
}
# More than ten experts, so that sorting their names as text cannot pass.
_EXPERTS = {"num_experts": 12, "moe_intermediate_size": 20, "num_experts_per_tok": 3}
_LLAMA4 = {
    "num_local_experts": 12,
    "intermediate_size": 20,
    "intermediate_size_mlp": 88,
    "max_position_embeddings": 16384,
    "rope_theta": 5e5,
}
_ROUTED = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 20,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
_LATENT = _ROUTED | {
    "num_key_value_heads": 8,
    "q_lora_rank": 28,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
    "head_dim": 6,
    "rms_norm_eps": 1e-6,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 24,
    "patch_size": 6,
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 56),
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

RECIPES = {
    "llama": ("llama", {}),
    "llama_square": ("llama", {"num_key_value_heads": 8, "head_dim": 6, "intermediate_size": 48}),
    "llama_tied": ("llama", {"tie_word_embeddings": True}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama_attention_bias": ("llama", {"attention_bias": True}),
    "llama_linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama_3": (
        "llama",
        {"rope_scaling": LLAMA3, "rope_theta": 5e5, "max_position_embeddings": 16384},
    ),
    "llama_yarn": ("llama", {"rope_scaling": YARN}),
    "llama_yarn_tuned": (
        "llama",
        {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mixtral": ("mixtral", {"num_local_experts": 12, "num_experts_per_tok": 3}),
    "gpt2": ("gpt2", {"n_inner": 88, "layer_norm_epsilon": 3e-4}),
    # Powers of two, which go into bfloat16 weights without rounding.
    "granite": (
        "granite",
        {"embedding_multiplier": 4.0, "residual_multiplier": 0.25, "logits_scaling": 8.0}
        | {"attention_multiplier": 0.5, "head_dim": 16, "tie_word_embeddings": True},
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.6}),
    "qwen2": ("qwen2", {}),
    "qwen2_windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 28, "head_dim": 6}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "maverick_text": (
        "llama4_text",
        _LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe": (
        "glm4_moe",
        _ROUTED | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    ),
    "qwen3_moe_mixed": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0, 3]}),
}
# Megatron-LM 0.21's stock model does not compute these.
MORE_RECIPES = {
    "deepseek_v3_direct": (
        "deepseek_v3",
        _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 5, "query_pre_attn_scalar": 16}),
    "scout_text": ("llama4_text", _LLAMA4),
    "scout": (
        "llama4",
        _LLAMA4 | {"rope_scaling": LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0}},
    ),
    "maverick": ("llama4", RECIPES["maverick_text"][1]),
}


def accept_for(target, *more):
    """The recipes have a RoPE base that only forks of the legacy model apply."""
    return [*more, *(["rope_theta"] if target == "megatron-legacy" else [])]


def build(model_type, dtype=torch.bfloat16, **settings):
    settings = json.loads(json.dumps(SIZES | settings))  # transformers edits what it is given
    if model_type == "llama4":
        images = {"boi_token_index": 97, "eoi_token_index": 98, "image_token_index": 100}
        config = transformers.Llama4Config(
            text_config=settings, vision_config=dict(_VISION), **images
        )
        model = transformers.Llama4ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    random = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.state_dict().items()):
        spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.3
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(torch.randn(parameter.shape, generator=random) * spread + is_gain)
    with warnings.catch_warnings(action="ignore"):  # of a complex buffer, which is not saved
        model.to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # float32 in every release
            buffer.data = torch.randn(buffer.shape, generator=random) * 0.1
    return model.eval()


def save(folder, recipe="llama", *, dtype=torch.bfloat16, **settings):
    model_type, base = (RECIPES | MORE_RECIPES).get(recipe, (recipe, {}))
    build(model_type, dtype, **base | settings).save_pretrained(folder)
    save_tokenizer(folder)
    return Path(folder)


def save_tokenizer(folder, size=SIZES["vocab_size"], **special):
    words = ["<unk>", "<s>", "</s>", "<pad>", *(f"w{number}" for number in range(4, size))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    # transformers 5 records a class that 4, and so NeMo, does not have.
    file = Path(folder) / "tokenizer_config.json"
    file.write_text(file.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    return Path(folder)


def load(folder):
    """By transformers 5, in float32, using every tensor and missing none."""
    multimodal = "vision_config" in config(folder)
    cls = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    model, info = cls.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(folder, ids=IDS):
    return load(folder)(torch.as_tensor(ids).reshape(1, -1)).logits[0].numpy()


def pixels(size=24):
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def image_features(folder):
    model = load(folder)
    tower = model.vision_model(pixels(model.config.vision_config.image_size))
    return model.multi_modal_projector(tower.last_hidden_state).numpy()


def error(found, reference):
    """The largest difference, as a share of the largest logit. Padding columns are left out."""
    found = np.asarray(found)[..., : reference.shape[-1]]
    return np.abs(found - reference).max() / np.abs(reference).max()


def with_padding(logits, rows):
    """The logits that a head has once it is padded with its mean row."""
    mean = logits.mean(axis=-1, keepdims=True)
    return np.concatenate([logits, mean.repeat(rows - logits.shape[-1], axis=-1)], axis=-1)


def loss(logits, ids=IDS):
    return torch.nn.functional.cross_entropy(
        torch.as_tensor(logits)[:-1], torch.tensor(ids[1:])
    ).item()


def weights(folder):
    shards = map(load_file, sorted(Path(folder).glob("*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(tensor.view(torch.uint8), second[name].view(torch.uint8)), name


def config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def settings(folder):
    """As transformers understands them, with every default filled in."""
    loaded = transformers.AutoConfig.from_pretrained(folder).to_dict()
    added = {"_name_or_path", "moe_layer_freq", "scoring_func", "topk_method"}  # for SGLang
    added |= {"hidden_act"} if "hidden_activation" in loaded else set()
    return {key: value for key, value in loaded.items() if key not in added}


def edit_config(folder, *removed, **changes):
    kept = {key: value for key, value in config(folder).items() if key not in removed}
    (Path(folder) / "config.json").write_text(json.dumps(kept | changes))


def edit_weights(folder, changes):
    """None removes a tensor."""
    edited = weights(folder) | changes
    kept = {name: tensor.clone() for name, tensor in edited.items() if tensor is not None}
    save_file(kept, Path(folder) / "model.safetensors", {"format": "pt"})


def add_prediction_layer(folder):
    """As the releases store one. transformers neither builds nor saves it."""
    tensors, depth, width = weights(folder), SIZES["num_hidden_layers"], SIZES["hidden_size"]
    last, new = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    shapes = {name.removeprefix(last): t for name, t in tensors.items() if name.startswith(last)}
    norm = tensors["model.norm.weight"]
    shapes |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), norm)
    shapes["eh_proj.weight"] = norm.new_empty(width, 2 * width)
    torch.manual_seed(0)
    added = {new + name: torch.randn_like(tensor) for name, tensor in shapes.items()}
    added[new + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    added[new + "shared_head.head.weight"] = tensors["lm_head.weight"]
    edit_weights(folder, added)
    edit_config(folder, "num_mtp_layers", num_nextn_predict_layers=1)
    return folder


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
