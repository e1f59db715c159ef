"""A run may have added tokens to its base's tokenizer without saving the result."""

from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.side_files.tokenizer import Tokenizer


def require_known(model: Model, findings: Findings) -> None:
    tokenizer = Tokenizer(model.files)
    if not model.run.added_tokens or not tokenizer.size:
        return
    if unknown := [token for token in model.run.added_tokens if tokenizer.id_of(token) is None]:
        findings.object_to(
            "new_special_tokens",
            f"The run added {some(unknown)} to its tokenizer. The output's lacks them, and would "
            "split text otherwise. Pass --tokenizer DIR with a tokenizer that has them.",
        )
