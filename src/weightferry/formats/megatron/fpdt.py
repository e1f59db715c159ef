"""What changed in Megatron-DeepSpeed's attention when it gained FPDT, in December 2024.

FPDT is its Fully Pipelined Distributed Transformer. No version records the change, but every run
since has FPDT's switch among its args.
"""

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.state_dict import StateDict

_ROPE = "use_rotary_position_embeddings"


def row_order(state: StateDict, version: float, options: ReadOptions, findings: Findings) -> float:
    """The checkpoint version whose order of the fused query, key and value rows a run has.

    The newer code has the order of version 0. It cannot run grouped queries, so a run with those
    was made with the older attention.
    """
    args, where = state.configs.get(ARGS, ({}, state.where))
    if "ds_sequence_parallel_fpdt" not in args:
        return version
    cfg = TypedConfig(args, f"args in {where}", findings, options.corrections)
    heads = cfg.get("num_attention_heads", int, 0)
    if cfg.get("qkv_by_head", bool) or cfg.get("num_key_value_heads", int, heads) != heads:
        return version
    findings.warn(
        "The fused attention weights were read as Megatron-DeepSpeed has used them since "
        "December 2024: all of a rank's queries, then its keys, then its values. If your code is "
        "older, and keeps the query, key and value of each head together, pass --set "
        "qkv_by_head=true."
    )
    _object_to_rope(cfg)
    return 0


def _object_to_rope(cfg: TypedConfig) -> None:
    """Only DeepSpeed's sequence parallelism expects the cosines that the newer code passes on."""
    forced = cfg.get("force_ds_sequence_parallel", bool)
    if cfg.get(_ROPE, bool) and not forced and cfg.get("ds_sequence_parallel_size", int, 1) == 1:
        cfg.findings.object_to(
            _ROPE,
            f"{cfg.where} has {_ROPE}. Since December 2024, stock Megatron-DeepSpeed takes the "
            "cosines of RoPE for its angles, which no other framework does. The output is the "
            "model that was trained only if your copy of the code had that mended.",
        )
