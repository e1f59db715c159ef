"""Refusals and notes about torchtitan, Meta's and Mistral's releases, and Megatron's forks."""

import json
import re
import shutil
import tarfile
import warnings

import numpy as np
import yaml
from safetensors.numpy import save_file

from advice.following import Refused
from advice.inputs import edit_json

_LLAMA, _MOE = "trainers/torchtitan_llama3_final", "trainers/torchtitan_qwen3_moe"
_MISTRAL = "trainers/mistral_consolidated"


def _with_params(folder, **changes):
    """None removes a key."""
    values = json.loads((folder / "params.json").read_text()) | changes
    kept = {key: value for key, value in values.items() if value is not None}
    (folder / "params.json").write_text(json.dumps(kept))
    return folder


def _release(make, dim=8, layers=1, more=(), **params):
    """One attention head of two rows, whatever the hidden size."""
    shapes = {"tok_embeddings": (4, dim), "output": (4, dim), "norm": (dim,)}
    for layer in (f"layers.{number}." for number in range(layers)):
        shapes |= {f"{layer}{name}_norm": (dim,) for name in ("attention", "ffn")}
        shapes |= {f"{layer}attention.w{x}": (2, dim) for x in "qkv"}
        shapes |= {f"{layer}feed_forward.w{x}": (2, dim) for x in "13"}
        shapes |= {layer + name: (dim, 2) for name in ("attention.wo", "feed_forward.w2")}
    shapes |= dict.fromkeys(more, (2,))
    (folder := make.new()).mkdir()
    tensors = {f"{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()}
    save_file(tensors, folder / "consolidated.safetensors")
    sizes = {"dim": dim, "n_layers": layers, "n_heads": 1, "head_dim": 2, "vocab_size": 4}
    (folder / "params.json").write_text(json.dumps(sizes | params))
    return folder


def torchtitan_without_a_config(make):
    base = make.sample(_LLAMA, "expected_hf")
    knows = {"--base": base, "--config": base / "config.json"}
    return Refused(make.convert(make.sample(_LLAMA)), knows)


def torchtitan_with_the_config_of_llama_3_2(make):
    base = make.sample(_LLAMA, "expected_hf")
    rope = json.loads((base / "config.json").read_text())["rope_parameters"] | {"factor": 32.0}
    edit_json(base, rope_parameters=rope)
    return Refused(make.convert(make.sample(_LLAMA), "--base", base))


def torchtitan_with_a_config_without_scaling(make):
    base = edit_json(make.sample(_LLAMA, "expected_hf"), rope_parameters={"rope_theta": 50000.0})
    return Refused(make.convert(make.sample(_LLAMA), "--base", base))


def torchtitan_with_a_config_that_has_yarn(make):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    base = edit_json(make.sample(_MOE, "expected_hf"), rope_parameters=yarn | {"rope_theta": 5e4})
    return Refused(make.convert(make.sample(_MOE), "--base", base))


def torchtitan_of_a_stock_size_with_another_rope_base(make):
    import torch
    import torch.distributed.checkpoint as dcp

    shapes = {"attention_norm": [256], "ffn_norm": [256], "attention.wo": [256, 8]}
    shapes |= {f"attention.w{name}": [8, 256] for name in "qkv"}
    shapes |= {f"attention.{name}_norm": [8] for name in "qk"}
    shapes |= {"feed_forward.w1": [4, 256], "feed_forward.w3": [4, 256]}
    shapes |= {"feed_forward.w2": [256, 4]}
    shapes = {f"layers.{n}.{name}": shape for n in range(8) for name, shape in shapes.items()}
    shapes |= {"tok_embeddings": [4, 256], "lm_head": [4, 256], "norm": [256]}
    weights = {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    with warnings.catch_warnings(action="ignore"):  # that it saves in one process
        dcp.save(weights, checkpoint_id=(run := make.new()) / "checkpoint/step-2", no_dist=True)
    config = {"model_type": "qwen3", "hidden_size": 256, "num_hidden_layers": 8, "vocab_size": 4}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    (file := run / "model.json").write_text(
        json.dumps(config | {"intermediate_size": 4, "rope_theta": 5e6})
    )
    return Refused(make.convert(run, "--config", file))


def torchtitan_with_a_config_that_routes_otherwise(make):
    base = edit_json(make.sample(_MOE, "expected_hf"), norm_topk_prob=False)
    return Refused(make.convert(make.sample(_MOE), "--base", base))


def torchtitan_with_a_trained_expert_bias(make):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    run = make.sample(_MOE)
    dcp_to_torch_save(run / "step-2", run / "whole.pt")
    state = torch.load(run / "whole.pt", weights_only=False)
    shutil.rmtree(run / "step-2")
    weights = {key: value for key, value in state.items() if re.match("tok|layers|norm|lm", key)}
    weights["layers.0.moe.expert_bias_E"] = torch.arange(4.0)
    with warnings.catch_warnings(action="ignore"):  # that it saves in one process
        dcp.save(weights, checkpoint_id=run / "step-2", no_dist=True)
    return Refused(make.convert(run, "--base", make.sample(_MOE, "expected_hf")))


def step_that_a_nemo_1_run_lacks(make):
    import torch

    folder = make.sample("nemo/nemo1_llama_single_ckpt")
    with tarfile.open(folder / "model.nemo") as archive:
        archive.extractall(folder, filter="data")
    state = torch.load(folder / "model_weights.ckpt", weights_only=False)
    cfg = yaml.safe_load((folder / "model_config.yaml").read_text())
    (run := make.new()).mkdir()
    torch.save({"state_dict": state, "hyper_parameters": {"cfg": cfg}}, run / "gpt-step=5.ckpt")
    return Refused(make.convert(run, "--iteration", "6"), {"--iteration": "5"})


def release_without_params(make):
    (source := make.sample(_MISTRAL)).joinpath("params.json").unlink()
    return Refused(make.convert(source), {"--base": make.sample(_MISTRAL, "expected_hf")})


def scaled_rope_of_llama_3_2(make):
    return Refused(make.convert(_release(make, 2048, 16, use_scaled_rope=True, rope_theta=5e5)))


def mistral_with_a_window_and_no_theta(make):
    source = _with_params(make.sample(_MISTRAL), rope_theta=None, sliding_window=16)
    return Refused(make.convert(source))


def mistral_with_a_vision_encoder(make):
    tower = ["vision_encoder.ln_pre", "vision_language_adapter.w_in", "patch_merger.merging_layer"]
    return Refused(make.convert(_release(make, more=tower, hidden_dim=2, rope_theta=1e6)))
