"""Where NeMo's classes compute something else than the model that they were imported from.

An import still has the original's weights, so the original is its one right reading. Weights that
NeMo has trained have learnt NeMo's function, and there the user has to choose.
"""

from collections.abc import Callable

from weightferry.dialects.nemo import classes, vision
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size


def report(
    cls: classes.NemoClass, a: Architecture, cfg: TypedConfig, was_trained: Callable[[], bool]
) -> None:
    if cls is classes.LLAMA4:
        _of_llama4(a, cfg, trained=was_trained())
    elif cls is classes.GEMMA2:
        _of_gemma2(a, cfg, trained=was_trained())


def report_tower(tower: TypedConfig, findings: Findings, *, trained: bool) -> None:
    if vision.runs_as_original(tower):
        return
    difference = (
        "NeMo runs this vision tower with an approximate GELU or with an epsilon of its own, and "
        "the output has the original model's: the exact GELU and 1e-5."
    )
    if trained:
        findings.object_to(
            vision.TOWER,
            f"{difference} So on images it would differ from the model that was trained. To "
            "convert the language model alone, pass --text-only.",
        )
    else:
        findings.note(difference)


def _of_llama4(a: Architecture, cfg: TypedConfig, *, trained: bool) -> None:
    findings = cfg.findings
    if a.rope_scaling and trained and "rope_scaling" not in cfg.corrections.values:
        findings.object_to(
            "rope_scaling",
            "NeMo's Llama 4 records RoPE scaling but never applies it, so this run trained without "
            "it. To export what was trained, pass --set rope_scaling=null. Otherwise the output "
            "has the original model's scaling.",
        )
    elif a.rope_scaling:
        findings.warn(
            "NeMo records this model's RoPE scaling but never applies it. The output applies it, "
            "with the recorded factor. NeMo does not record low_freq_factor, high_freq_factor or "
            "the original length, so they are 1, 4 and 8192 unless weightferry.json or --base "
            "has them."
        )
    if trained and a.attention_chunk_size:
        _object_beyond(a.attention_chunk_size, "attention_chunk_size", "chunks", a, cfg)
    findings.warn(
        "The output has the attention chunks and temperature of the original Llama 4. NeMo does "
        "not compute those in the same way, so its results differ from about position 8192 on."
    )


def _of_gemma2(a: Architecture, cfg: TypedConfig, *, trained: bool) -> None:
    if not a.sliding_window:
        return
    if trained:
        _object_beyond(a.sliding_window, "sliding_window", "windows", a, cfg)
    cfg.findings.warn(
        "The output has the attention windows of the original Gemma 2. NeMo puts them in the "
        f"other half of the layers, so its results differ beyond {a.sliding_window:,} tokens."
    )


def _object_beyond(limit: int, setting: str, what: str, a: Architecture, cfg: TypedConfig) -> None:
    """NeMo and the original agree on a text of up to `limit` tokens."""
    length = cfg.get("seq_length", Size, 0)
    if min(length, a.max_position_embeddings) > limit:
        cfg.findings.object_to(
            setting,
            f"The run may have trained on {length:,} tokens, and beyond {limit:,} NeMo's attention "
            f"{what} are not the original model's, which the output would have. To export the "
            f"length at which the two agree, pass --set max_position_embeddings={limit}.",
        )
