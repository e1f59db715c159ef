"""`--init-head`: gives an output head to a model that has none."""

from dataclasses import replace

from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.edits import with_architecture
from weightferry.model.params import EMBEDDING, HEAD
from weightferry.tensors.generated import Normal

_DEVIATION = 0.02


def with_random_head(model: Model, findings: Findings) -> Model:
    if model.architecture.has_head:
        findings.note("The source has a head, so --init-head changed nothing.")
        return model
    if model.architecture.num_labels:
        findings.leave_behind("the score head")
        model = with_architecture(model, model.architecture.replace(num_labels=0), Findings())
    embedding = model.weights[EMBEDDING]
    findings.warn(
        "The output head has random weights, so train it before you use the logits. They are "
        f"drawn from a normal distribution with a standard deviation of {_DEVIATION} and a fixed "
        "seed."
    )
    return replace(
        model,
        architecture=model.architecture.replace(has_head=True),
        weights=model.weights | {HEAD: Normal(embedding.shape, embedding.dtype, _DEVIATION)},
        hf_config={key: value for key, value in model.hf_config.items() if key != "architectures"},
    )
