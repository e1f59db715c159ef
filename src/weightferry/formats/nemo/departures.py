"""Where NeMo's classes compute something else than the model that they were imported from.

An import still has the original's weights, so the original is its one right reading. Weights that
NeMo has trained have learnt NeMo's function, and there the user has to choose.
"""

from weightferry.containers.torch_file import TorchFile
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.formats.nemo import classes
from weightferry.model import Architecture
from weightferry.model.architecture import Size
from weightferry.model.stated import Stated
from weightferry.storage import Location


def report(cls: classes.NemoClass, a: Architecture, stated: Stated, weights: Location) -> None:
    if cls is classes.LLAMA4:
        _of_llama4(a, stated, trained=_was_trained(weights))
    elif cls is classes.GEMMA2:
        _of_gemma2(a, stated, trained=_was_trained(weights))


def _was_trained(weights: Location) -> bool:
    if not (weights / COMMON).is_file():
        return False
    state = TorchFile.open(weights / COMMON).content
    step = state.get("global_step") if isinstance(state, dict) else None
    return isinstance(step, int) and step > 0


def _of_llama4(a: Architecture, stated: Stated, *, trained: bool) -> None:
    findings = stated.findings
    if a.rope_scaling and trained and "rope_scaling" not in stated.corrections.values:
        findings.object_to(
            "rope_scaling",
            "NeMo's Llama 4 records RoPE scaling but never applies it, so this run trained without "
            "it. To export what was trained, pass --set rope_scaling=null. Otherwise the output "
            "has the original model's scaling.",
        )
    elif a.rope_scaling:
        findings.note(
            "NeMo records this model's RoPE scaling but never applies it. The output has the "
            "recorded factor; for the others NeMo has no field, so they are 1, 4 and 8192 unless "
            "weightferry.json or --base has them."
        )
    if trained and a.attention_chunk_size:
        _object_beyond(a.attention_chunk_size, "attention_chunk_size", "chunks", a, stated)
    findings.note(
        "The output has the original Llama 4's attention chunks and temperature. NeMo computes "
        "otherwise from about position 8192 on."
    )


def _of_gemma2(a: Architecture, stated: Stated, *, trained: bool) -> None:
    if not a.sliding_window:
        return
    if trained:
        _object_beyond(a.sliding_window, "sliding_window", "windows", a, stated)
    stated.findings.note(
        f"The output has the original Gemma 2's attention windows. NeMo has them in the other "
        f"half of the layers, and so computes otherwise beyond {a.sliding_window:,} tokens."
    )


def _object_beyond(limit: int, setting: str, what: str, a: Architecture, stated: Stated) -> None:
    """NeMo and the original agree on a text of up to `limit` tokens."""
    length = stated.get("seq_length", Size, 0)
    if min(length, a.max_position_embeddings) > limit:
        stated.findings.object_to(
            setting,
            f"The run may have trained on {length:,} tokens, and beyond {limit:,} NeMo's attention "
            f"{what} are not the original model's, which the output would have. To export the "
            f"length at which the two agree, pass --set max_position_embeddings={limit}.",
        )
