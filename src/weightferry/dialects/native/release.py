"""The models that Meta and Mistral release for their own code, described by `params.json`."""

from dataclasses import replace
from typing import ClassVar

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.native import names, params, ranks
from weightferry.dialects.native.dialect import Native, with_weights
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model
from weightferry.model.run import Run, UncertainLength
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.state_dict import StateDict

_FIRST_GATE = "layers.0.feed_forward.w1.weight"
_VISION = ("vision_", "patch_merger.", "pre_mm_projector_norm.")  # of Pixtral and Mistral 3
_LLAMA_3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")


class Release(Native):
    """Its state dict has every tensor as shards, with one for each file."""

    name: ClassVar = "meta"
    without_settings: ClassVar = (
        f"has no {params.NAME}, which describes the model. Put it there, or pass --base with the "
        "model's Hugging Face release."
    )

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        if params.NAME in state.configs:
            model = _described_by_params(state, options, findings)
        else:
            model = self.read_config(state, options, findings)
        state = _without_vision(state, findings)
        ranks.require_all(state, model.architecture)
        state = replace(state, tensors=dict(ranks.joined(state, model.architecture, findings)))
        return with_weights(model, state, findings, interleaved=True)


def _described_by_params(state: StateDict, options: ReadOptions, findings: Findings) -> Model:
    values, where = state.configs[params.NAME]
    cfg, base = TypedConfig(values, where, findings, options.corrections), options.base
    is_tied = bool(base and base.tie_word_embeddings)  # Llama 3.2 stores its head a second time
    a = params.read(cfg, base, _sizes_in_tensors(state, cfg) | {"tie_word_embeddings": is_tied})

    family = "llama"
    if params.is_mistrals(values):
        family = "mixtral" if a.num_experts else "mistral"
    guessed = UncertainLength("that of the releases with such settings", trained=0)
    count = len(next(iter(state.shards.values())))
    run = Run(
        parallelism={"tp": count} if count > 1 else {},
        uncertain_length=None if params.stated_length(cfg) else guessed,
    )
    return Model(a, {}, state.files, family, _token_ids(Tokenizer(state.files)), run=run)


def _sizes_in_tensors(state: StateDict, cfg: TypedConfig) -> Values:
    """The vocabulary and the feed-forward size, which params.json need not state."""
    embedding = state.shards.get(names.EMBEDDING)
    if not embedding or len(embedding[0].tensor.shape) != 2:
        way_out = "Only whole text models can be converted."
        raise DamagedError(state.where, f"it has no matrix {names.EMBEDDING}", way_out)
    rows, columns = embedding[0].tensor.shape
    sizes = {"vocab_size": rows * len(embedding) if columns == cfg.get("dim", int) else rows}
    if (gate := state.shards.get(_FIRST_GATE)) and gate[0].tensor.shape:
        sizes["intermediate_size"] = sum(shard.tensor.shape[0] for shard in gate)
    return sizes


def _token_ids(tokenizer: Tokenizer) -> Values:
    """Meta's code also stops at the end of a turn, whether or not the model was tuned to chat."""
    ids = tokenizer.special_ids(images=False)
    if tokenizer.special_tokens.get("eos_token") == _LLAMA_3_STOPS[0]:
        ids["eos_token_id"] = [n for n in map(tokenizer.id_of, _LLAMA_3_STOPS) if n is not None]
    return ids


def _without_vision(state: StateDict, findings: Findings) -> StateDict:
    """One refusal stands for all of the encoder's tensors that `--drop` does not name."""
    refused = {n for n in state.shards if n.startswith(_VISION) and not findings.drops(n)}
    if starts := [start for start in _VISION if any(name.startswith(start) for name in refused)]:
        flags = " ".join(f"--drop '{start}*'" for start in starts)
        findings.refusals.append(
            f"{state.where} has a vision encoder, which weightferry reads only in the model's "
            f"Hugging Face release. For the text model alone, pass {flags}."
        )
    return replace(state, shards={n: s for n, s in state.shards.items() if n not in refused})
