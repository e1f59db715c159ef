"""Changes to a copy of a family's sample, for what no sample has."""

import re

import torch
import transformers

from support import family_samples, models

NGRAMS = {
    "ple_layer_ids": [1, 2],
    "ple_embed_dim": 18,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 12,
    "seed": 7,
    "eos_token_id": [11, 3],
}


def add_twelfth_expert(folder):
    """Most samples have eleven, which no ranks can divide. No other size of theirs is eleven."""
    config = folder / "config.json"
    config.write_text(re.sub(r'(experts": )11\b', r"\g<1>12", config.read_text()))
    added = {}
    for name, tensor in models.weights(folder).items():
        if 11 in tensor.shape:
            axis = tensor.shape.index(11)
            added[name] = torch.cat([tensor, -tensor.narrow(axis, 0, 1)], axis)
        elif ".experts.10." in name:
            added[name.replace(".experts.10.", ".experts.11.")] = -tensor
    models.edit_weights(folder, added)


def add_prediction_layer_of_deepseek_v4(folder):
    stored, random = models.weights(folder), torch.Generator().manual_seed(0)
    width = len(stored["norm.weight"])
    like = {
        name.removeprefix("layers.2."): tensor
        for name, tensor in stored.items()
        if name.startswith(("layers.2.", "hc_head_", "norm.")) and "compressor" not in name
    }
    like |= {f"{each}norm.weight": stored["norm.weight"] for each in "eh"}
    like |= {f"{each}_proj.weight": stored["norm.weight"].expand(width, -1) for each in "eh"}
    models.edit_weights(
        folder,
        {f"mtp.0.{n}": torch.randn(t.shape, generator=random).to(t.dtype) for n, t in like.items()},
    )
    models.edit_config(folder, num_nextn_predict_layers=1, compress_ratios=[0, 4, 128, 0])


def add_prediction_layer_of_glm5_next(folder):
    stored, layer = models.weights(folder), "model.language_model.layers.2."
    norm = stored["model.language_model.norm.weight"]
    added = {
        name.replace(".layers.1.", ".layers.2."): tensor + 1
        for name, tensor in stored.items()
        if ".layers.1." in name and ".hc_" not in name
    }
    added |= {f"{layer}{each}norm.weight": norm + 1 for each in ("e", "h", "shared_head.")}
    added[f"{layer}eh_proj.weight"] = torch.rand(len(norm), 2 * len(norm), dtype=norm.dtype)
    models.edit_weights(folder, added)
    text = models.config(folder)["text_config"] | {"num_nextn_predict_layers": 1}
    models.edit_config(folder, text_config=text)


def save_whole_qwen4(folder):
    """The sample of its language model, with n-gram embeddings and the tower of Qwen3.5."""
    samples = family_samples.by_name()
    outer = models.config(samples["qwen3_5_moe"] / "expected_hf")
    text = models.config(samples["qwen4_exp_text"] / "expected_hf") | NGRAMS
    text |= {"vocab_size": outer["text_config"]["vocab_size"], "num_hidden_layers": 3}
    text["num_experts"] = 12
    text["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    pairs = int(text["head_dim"] * text["rope_parameters"]["partial_rotary_factor"]) // 2
    text["rope_parameters"] |= {"mrope_section": [pairs - 2, 1, 1], "mrope_interleaved": True}
    vision = outer["vision_config"] | {"out_hidden_size": text["hidden_size"]}
    del vision["model_type"]
    ids = {key: value for key, value in outer.items() if key.endswith("_token_id")}
    config = transformers.Qwen4ExpConfig(text_config=text, vision_config=vision, **ids)
    models.randomised(transformers.Qwen4ExpForConditionalGeneration(config)).save_pretrained(folder)
    return folder


def add_prediction_layer_of_ernie(folder):
    stored = models.weights(folder)
    norm = stored["model.norm.weight"]
    added = {n.replace("layers", "mtp_block"): t for n, t in stored.items() if ".layers.0." in n}
    added |= {f"model.mtp_{each}_norm.0.weight": norm for each in ("emb", "hidden")}
    added["model.mtp_linear_proj.0.weight"] = norm.repeat(len(norm), 2)
    models.edit_weights(folder, added)
    return folder
