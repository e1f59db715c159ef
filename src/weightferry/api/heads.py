"""Taking the output head off a model, and giving one to a model that has none."""

from dataclasses import replace

import msgspec

from weightferry.formats.interface import WriteOptions
from weightferry.model import Findings, Model, Weight
from weightferry.tensors.generated import Normal

HEADLESS = "-headless"

_HEAD = Weight("head")
_DEVIATION = 0.02


def adjust(
    model: Model, target: str, options: WriteOptions, findings: Findings, *, init_head: bool
) -> tuple[Model, WriteOptions]:
    """For `--init-head` and `--model FAMILY-headless`. Only Hugging Face has bare models."""
    if init_head:
        model = _with_random_head(model, findings)
    if options.model and options.model.lower().endswith(HEADLESS):
        family = options.model[: -len(HEADLESS)]
        options = replace(options, model=family)
        if target == "hf":
            model = _bare(model, family, findings)
    return model, options


def _with_random_head(model: Model, findings: Findings) -> Model:
    if model.architecture.has_head:
        findings.note("The source has a head, so --init-head changed nothing.")
        return model
    embedding = model.weights[Weight("embedding")]
    findings.note(
        f"The output head is random (normal, deviation {_DEVIATION}, the same in every run). "
        "Train it before using the logits."
    )
    return replace(
        model,
        architecture=msgspec.structs.replace(model.architecture, has_head=True),
        weights=model.weights | {_HEAD: Normal(embedding.shape, embedding.dtype, _DEVIATION)},
        hf_config={key: value for key, value in model.hf_config.items() if key != "architectures"},
    )


def _bare(model: Model, asked: str, findings: Findings) -> Model:
    from weightferry.formats.hf.config import choose_family

    family, held = choose_family(model, asked)
    tied = held.tie_word_embeddings
    if _HEAD in model.weights:
        findings.leave_behind("the output head")
    architecture = msgspec.structs.replace(
        model.architecture,
        tie_word_embeddings=tied,
        has_head=tied,
        logit_scale=held.logit_scale,
        final_logit_softcapping=held.final_logit_softcapping,
    )
    return replace(
        model,
        architecture=architecture,
        weights={weight: tensor for weight, tensor in model.weights.items() if weight != _HEAD},
        hf_config=model.hf_config | {"architectures": [family.bare_class]},
    )
