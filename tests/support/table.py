"""Makes docs/support.md by converting a model of each family to each format and back.

`make support` runs it. The judged tests take their cases from the lists here, so a cell cannot
claim a judge that did not run.
"""

import re
import tempfile
from pathlib import Path

import weightferry
from support import edited_samples, family_samples, models, samples
from support.rank_cases import OF_BRIDGE, OF_MEGATRON_LM
from support.recipes import ALL_RECIPES, BRIDGE_RECIPES, RECIPES
from weightferry import formats
from weightferry.dialects.hf.families import by_model_type
from weightferry.model.architecture import FEATURES

PAGE = Path(__file__).parents[2] / "docs/support.md"

# The recipes that NeMo runs, and the config class that it must have built.
NEMO_CLASSES = {
    "llama_tied": "LlamaConfig",
    "llama_biases": "LlamaConfig",
    "llama_linear": "LlamaConfig",
    "llama_3": "Llama31Config",
    "mistral": "MistralConfig7B",
    "mixtral": "MixtralConfig",
    "qwen2": "Qwen2Config",
    "qwen3": "Qwen3Config",
    "qwen3_moe": "Qwen3MoEConfig",
    "gemma": "GemmaConfig",
    "scout_text": "Llama4Config",
    "phi3": "GPTConfig",
    "gpt2": "GPTConfig",
    "granite": "LlamaConfig",
    "deepseek_v3_direct": "DeepSeekV3Config",
}

# The first recipe of each family stands for it. A family without one has a sample instead.
FAMILIES = {kind: recipe for recipe, (kind, _) in reversed(ALL_RECIPES.items())} | {
    "llama4": "maverick"
}
IN_RANK_FILES = [recipe for recipe in FAMILIES.values() if recipe in RECIPES]
# This family has neither. test_qwen4_judged.py puts its model together from two samples.
_WHOLE_QWEN4 = "qwen4_exp"


def _model_type(name):
    if name == _WHOLE_QWEN4:
        return name
    sample = family_samples.by_name().get(name)
    return samples.about(sample)["model_type"] if sample else ALL_RECIPES[name][0]


def _judged_families(to):
    recipes = {
        "hf": ALL_RECIPES,
        "megatron": RECIPES | BRIDGE_RECIPES,
        "megatron-torch": IN_RANK_FILES,
        "nemo": [*NEMO_CLASSES, "maverick"],
    }
    sampled = {*family_samples.by_model_type(), _WHOLE_QWEN4} if to in ("hf", "megatron") else ()
    if to == "megatron-torch":
        sampled = {_model_type(case.model) for case in (*OF_MEGATRON_LM, *OF_BRIDGE)}
    return {*(ALL_RECIPES[recipe][0] for recipe in recipes.get(to, ())), *sampled}


_IDS = [number % 40 + 8 for number in models.IDS]  # within every vocabulary, and none of an image

_INTRODUCTION = """\
# Support

This table says which model families convert to and from which formats. A family is the
`model_type` in a model's `config.json`, and each column is a value of `--to`.

- **yes, tested**: the real framework loads the output in `make test` and gives transformers'
  logits.
- **yes**: the model converts to the format and back, and then gives the same logits. The format's
  page says what else has been tested.
- **no: `feature`**: the format lacks that feature of the model, so the conversion stops. If the
  feature is `vision`, `--text-only` leaves the vision tower out.
- **no**: the format has no class that builds this model.

`make support` writes this page by converting one tiny model of each family. A released model can
have settings that the tiny one lacks, so try yours. This command writes nothing:

```sh
weightferry convert MODEL OUT --to megatron --dry-run
```

Kimi K2 (`kimi_k2`) is supported wherever `deepseek_v3` is. For a RoPE base other than 10,000,
`megatron-legacy` needs `--accept rope_theta`, because only forks of the legacy model apply that
setting. [Families](families.md) has notes on particular models.

"""


def _source(kind, folder):
    """A model of the family in float32, in which a scale that goes into a weight barely rounds."""
    if kind in FAMILIES:
        return models.save(folder, FAMILIES[kind], dtype=models.torch.float32)
    if kind == _WHOLE_QWEN4:
        original = edited_samples.save_whole_qwen4(folder.with_name(f"{kind} as saved"))
    else:
        assert kind in family_samples.by_model_type(), f"{kind} has neither a recipe nor a sample"
        original = family_samples.by_model_type()[kind] / "expected_hf"
    weightferry.convert(original, folder, dtype="float32")
    return folder


def _cell(source, logits, kind, to, scratch):
    try:
        weightferry.convert(
            source, scratch / "there", to, accept=models.accept_for(to), overwrite=True
        )
    except weightferry.RefusedError as refusal:
        if "--text-only" in str(refusal):
            return "no: `vision`"
        setting = re.search(r"(?:The model has|--accept) (\w+)", str(refusal))
        return f"no: `{setting[1]}`" if setting and setting[1] in FEATURES else "no"
    weightferry.convert(scratch / "there", scratch / "back", overwrite=True)
    assert models.error(models.logits(scratch / "back", _IDS), logits) < 1e-5, (kind, to)
    return "yes, tested" if kind in _judged_families(to) else "yes"


def page():
    names = sorted((entry.name for entry in formats.ENTRIES), key=lambda n: (n == "cerebras", n))
    rows = [["Family", *(f"`{name}`" for name in names)], ["---"] * (len(names) + 1)]
    with tempfile.TemporaryDirectory() as scratch:
        for kind in sorted(by_model_type().keys() - {"kimi_k2"}):
            source = _source(kind, Path(scratch, kind))
            logits = models.logits(source, _IDS)
            cells = (
                _cell(source, logits, kind, to, Path(scratch, f"{kind} to {to}")) for to in names
            )
            rows.append([f"`{kind}`", *cells])
    return _INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    models.transformers.logging.disable_progress_bar()
    models.transformers.logging.set_verbosity_error()
    PAGE.write_text(page())
