"""`check`: whether a checkpoint is a working language model, by its loss on a text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from weightferry import formats
from weightferry.api.checkpoint import AnySource, without_refusals
from weightferry.errors import RefusedError, UsageError
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.params import EMBEDDING
from weightferry.options import SourceOptions
from weightferry.pipeline.fit import fit
from weightferry.pipeline.input import Input
from weightferry.pipeline.target import Target
from weightferry.pipeline.transform import without_tower
from weightferry.proof.arrays import require
from weightferry.proof.passes import Pass
from weightferry.proof.verdict import Verdict, judge, with_padding
from weightferry.tensors import Zeros, concat
from weightferry.tensors.arithmetic import cast

_SAMPLE = Path(__file__).parents[1] / "proof/sample.txt"

TOKENS = 1024
MOST_TOKENS = 4096  # attention takes memory for the square of this
_LEAST_TOKENS = 16
_MOST_CHARACTERS_IN_A_TOKEN = 64


def check(
    source: AnySource,
    *,
    text: str | None = None,
    tokens: int = TOKENS,
    slips: bool = True,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[SourceOptions],
) -> Verdict:
    """Compute the loss on the first `tokens` of `text`, and with each known slip undone.

    `progress` is called with the layers done and the layers in all, the head among them. It
    starts again if a large model needs a second pass to confirm a slip.
    """
    if not _LEAST_TOKENS <= tokens <= MOST_TOKENS:
        raise UsageError(f"--tokens must be between {_LEAST_TOKENS} and {MOST_TOKENS}.")
    found = without_refusals(source, options)
    if found.require_family("check").architecture.num_labels:
        raise RefusedError(f"{found.source.where} gives scores and no logits, so it has no loss.")
    if not found.model.architecture.has_head:
        raise RefusedError(
            f"{found.source.where} has no output head, so it has no loss. If its head was tied "
            "to the embedding, pass --set tie_word_embeddings=true."
        )
    require("check", "torch", "transformers")
    from weightferry.dialects.hf import config
    from weightferry.proof import streamed, transformers_model
    from weightferry.proof.layerwise import Runner, TokenLosses, Variant
    from weightferry.proof.trials import run_trials, suspects

    reading = Pass(found.locations)
    notes = found.findings.notes_not_about(found.stored_features)  # of which `as_run` says more
    whole = found.as_run("The checkpoint", found.findings.accept, notes)
    as_run = without_tower(whole, Findings())  # a text never reaches it
    vocab_size = as_run.architecture.vocab_size
    runner = Runner(_with_padding(as_run, found), reading)
    target, findings = Target.of(formats.HUB.name, {}), Findings(accept=found.findings.accept)
    model = fit(runner.switched, None, target, findings)
    family = config.choose_family(model, None)[0]
    document = config.write(model, family) | {"architectures": [family.causal_class]}
    model_class, settings = transformers_model.class_and_config(document)

    if text is None:
        text = _SAMPLE.read_text("utf-8")
    a = model.architecture
    length = min(tokens, a.max_position_embeddings)
    ids = transformers_model.tokenize(
        text[: length * _MOST_CHARACTERS_IN_A_TOKEN], model.files, settings
    )
    if len(ids) > length:
        notes.append(f"Only the first {length:,} tokens of the text were used.")
    ids = _usable(ids[:length], vocab_size)

    reading.enforce(found.findings.checks)
    tensors = family.write_tensors(family.rules_for(a), model.weights, model)

    def run(variants: Sequence[Variant]) -> list[TokenLosses]:
        with transformers_model.consulting("run this model", "Upgrade it, or correct the config."):
            network = streamed.empty_model(model_class, settings, without=family.tower)
            return runner.losses(network, tensors, ids, variants, vocab_size, progress or _ignore)

    menders = suspects(runner.model) if slips else {}
    losses, undone = run_trials(run, runner.model, menders, len(ids), vocab_size)
    reading.finish()
    ruled_out = [slip for slip in menders if slip not in undone]
    verdict = judge(found.source.where, ids, losses.of_model, undone, ruled_out, vocab_size, notes)
    return with_padding(verdict, losses.with_padding, vocab_size, a.vocab_size)


def _with_padding(model: Model, found: Input) -> Model:
    """Put back the rows that reading cut off, as far as the framework would load them."""
    stored, padding = found.as_read, model.run.padding
    if stored is None or padding is None:
        return model
    size, stored_rows = model.architecture.vocab_size, stored.architecture.vocab_size
    rows = padding.loaded_rows or (padding.at_least if padding.exact else stored_rows)
    if rows <= size:
        return model
    weights, kept = dict(model.weights), min(rows, stored_rows) - size
    for weight in model.weights_used_as("vocabulary"):
        real = weights[weight]
        whole = stored.weights.get(weight) or stored.weights[EMBEDDING]
        zeros = Zeros((rows - size - kept, real.shape[1]), real.dtype)
        weights[weight] = concat([real, cast(whole.narrow(0, size, kept), real.dtype), zeros])
    architecture = model.architecture.replace(vocab_size=rows)
    return replace(model, architecture=architecture, weights=weights)


def _usable(ids: list[int], rows: int) -> list[int]:
    if len(ids) < _LEAST_TOKENS:
        raise UsageError(
            f"The text has {len(ids)} tokens, and a loss needs {_LEAST_TOKENS}. Give a longer one."
        )
    if max(ids) >= rows:
        raise RefusedError(
            f"The tokenizer gives the id {max(ids):,}, but the embedding has {rows:,} rows. "
            "Pass the model's own --tokenizer."
        )
    return ids


def _ignore(done: int, total: int) -> None:
    pass
