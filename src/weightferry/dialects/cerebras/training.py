"""The fields of the `model` section that say how to train, for the release that is written."""

from weightferry.dialects.cerebras import fields
from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.model import Model

# The keys of a Hugging Face config that mean the same.
_FROM_HF = {
    "initializer_range": "initializer_range",
    "attention_dropout": "attention_dropout_rate",
    "attn_pdrop": "attention_dropout_rate",
    "resid_pdrop": "dropout_rate",
    "embd_pdrop": "embedding_dropout_rate",
    "router_aux_loss_coef": "moe.load_balancing_loss_coef",
}

# A flat params file has these in its model section. From 2.4 on, the Model Zoo hands them to its
# trainer, and the model itself rejects them.
TRAINER_FIELDS = "mixed_precision", "use_bfloat16", "fp16_type", "compression", "selective_grad"
# No field of the model: it marks a source whose params go with its optimizer state.
IS_RUN = "is_run"


def write(model: Model, source: Values, release: Release, findings: Findings) -> Values:
    """`source` is the model section of a Cerebras source, and otherwise empty."""
    if source:
        given = {k: v for k, v in source.items() if k in fields.TRAINING and v is not None}
        given.setdefault("dropout_rate", 0.1)  # releases before 2.3 have no default
        _respell_precision(given, release)
    else:
        given = dict.fromkeys(("dropout_rate", "attention_dropout_rate"), 0.0)
        for key, name in _FROM_HF.items():
            if type(value := model.hf_config.get(key)) in (int, float):
                given[name] = value
    if not model.architecture.num_experts:
        given = {key: value for key, value in given.items() if not key.startswith("moe.")}
    with_run = TRAINER_FIELDS if source.get(IS_RUN) else ()
    if lacking := [k for k in given if not fields.accepts(release, k) and k not in with_run]:
        findings.leave_behind(
            f"training settings that the model of {release} lacks: {some(lacking)}"
        )
    given.setdefault("mixed_precision", True)  # a CS system runs nothing else
    return {key: value for key, value in given.items() if fields.accepts(release, key)}


def for_trainer(source: Values, release: Release) -> Values:
    """The `TRAINER_FIELDS` of a run's model section, as a release reads them in flat params."""
    given = {key: source[key] for key in TRAINER_FIELDS if source.get(key) is not None}
    release = min(release, Release(2, 3))
    _respell_precision(given, release)
    return {key: value for key, value in given.items() if fields.accepts(release, key)}


def _respell_precision(given: Values, release: Release) -> None:
    if "use_bfloat16" in given and fields.accepts(release, "fp16_type"):
        given.setdefault("fp16_type", "bfloat16" if given.pop("use_bfloat16") else "float16")
    has_older_spelling = given.get("fp16_type") in ("bfloat16", "float16")
    if has_older_spelling and fields.accepts(release, "use_bfloat16"):
        given["use_bfloat16"] = given.pop("fp16_type") == "bfloat16"
