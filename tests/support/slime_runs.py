"""Runs as slime saves them, put together from the tensors of Bridge's samples of Qwen."""

import json

from support import plans, samples
from weightferry.containers import dcp, safetensors, torch_file
from weightferry.containers.pickling import Global, Instance
from weightferry.plan import OutputFile
from weightferry.storage import locate


def _arguments(config):
    """Those of slime's scripts, among which the delta nets' sizes are Megatron's defaults."""
    rope = config.get("rope_parameters", config)
    args = {
        "hf_checkpoint": "base",
        "num_layers": config["num_hidden_layers"],
        "ffn_hidden_size": config["intermediate_size"],
        "group_query_attention": True,
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "add_bias_linear": False,
        "qk_layernorm": True,
        "use_gated_attention": True,
        "normalization": "RMSNorm",
        "apply_layernorm_1p": True,
        "norm_epsilon": config["rms_norm_eps"],
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope["partial_rotary_factor"],
        "swiglu": True,
        "untie_embeddings_and_output_weights": True,
        "mtp_num_layers": config.get("mtp_num_hidden_layers"),
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
    }
    same = "hidden_size", "num_attention_heads", "vocab_size", "max_position_embeddings"
    args |= {key: config[key] for key in same}
    if "num_experts" in config:
        args |= {
            "num_experts": config["num_experts"],
            "moe_ffn_hidden_size": config["moe_intermediate_size"],
            "moe_router_topk": config["num_experts_per_tok"],
            "moe_shared_expert_intermediate_size": config["shared_expert_intermediate_size"],
        }
    return args


def _parts(name):
    sample = samples.folders("families")[name]
    stored = dcp.DistributedCheckpoint(locate(next(sample.glob("checkpoint/iter_*"))))
    tensors = {key: stored.tensor(key) for key in stored.keys if stored.is_tensor(key)}
    original = safetensors.read(locate(sample / "expected_hf/model.safetensors"))
    return tensors, original, json.loads((sample / "expected_hf/config.json").read_text())


def _save(tensors, args, folder):
    pieces = [dcp.Piece(key, t.shape, (0,) * len(t.shape), t) for key, t in tensors.items()]
    common = {"args": Instance(Global("argparse", "Namespace"), args)}
    backend = json.dumps({"sharded_backend": "torch_dist"}).encode()
    files = [
        *dcp.lay_out("iter_0000001/", pieces, {}, 1 << 30),
        OutputFile("iter_0000001/common.pt", torch_file.without_tensors(common)),
        OutputFile("iter_0000001/metadata.json", backend),
        OutputFile("latest_checkpointed_iteration.txt", b"1"),
    ]
    plans.execute(files, folder)
    return folder


def with_modules_of_transformers(name, spec, folder, fused_name="linear_qkv"):
    tensors, original, config = _parts(name)
    for key, tensor in original.items():
        layer, found, rest = key.removeprefix("model.").partition("linear_attn.")
        if found:
            module = f"decoder.{layer}self_attention."
            own = module + "linear_attn.", module + "input_layernorm."
            tensors = {
                k: t for k, t in tensors.items() if k.startswith(own) or not k.startswith(module)
            }
            tensors[own[0] + rest] = tensor
            tensors[own[1] + "weight"] = original[f"model.{layer}input_layernorm.weight"]
    tensors = {key.replace("linear_qkv", fused_name): tensor for key, tensor in tensors.items()}
    args = _arguments(config) | {"spec": [f"slime_plugins.models.{spec}", f"get_{spec}_spec"]}
    return _save(tensors, args, folder)


def with_keys_of_megatron(name, folder, *, centred):
    tensors, original, config = _parts(name)
    for key in [] if centred else [key for key in original if "linear_attn.norm." in key]:
        layer = key.split(".")[2]
        tensors[f"decoder.layers.{layer}.self_attention.out_norm.weight"] = original[key]
    args = _arguments(config) | {k: v for k, v in config.items() if k.startswith("linear_")}
    del args["use_gated_attention"]
    args |= {
        "attention_output_gate": True,
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": config["full_attention_interval"],
    }
    return _save(tensors, args, folder)
