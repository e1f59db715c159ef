"""Nemotron-H with MLPs beside experts, which no sample has."""

BRIDGE_RECIPES = {
    "nemotron_h_mixed": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M-*EME",
            "num_hidden_layers": 6,
            "mamba_num_heads": 12,
            "mamba_head_dim": 6,
            "n_groups": 4,
            "ssm_state_size": 14,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "moe_shared_expert_intermediate_size": 28,
            "moe_latent_size": 16,
            "routed_scaling_factor": 2.5,
        },
    )
}
