"""The names within Qwen4's new modules, which Megatron-Bridge has kept from transformers."""


def of_streams(attention: str, mlp: str, final: str) -> dict[str, str]:
    """The role of each name. The arguments are the prefixes of the three kinds of module."""
    parts = {
        "hc_norm": "mix_norm",
        "input_mix_weight_down": "mix_down",
        "input_mix_weight_up": "mix_up",
        "block_inject_weight": "inject",
    }
    places = {"attention": attention, "mlp": mlp, "final": final}
    return {
        f"{prefix}{name}.*": f"{place}_{role}"
        for place, prefix in places.items()
        for name, role in parts.items()
        if (place, role) != ("final", "inject")
    }


def of_indexer(prefix: str) -> dict[str, str]:
    return {
        f"{prefix}index_qk_proj.*": "block_index_qk",
        f"{prefix}q_layernorm.*": "block_index_q_norm",
        f"{prefix}k_layernorm.*": "block_index_k_norm",
    }
