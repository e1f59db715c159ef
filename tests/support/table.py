"""Makes docs/support.md by converting a model of each family to each format and back.

`make support` runs it. The judged tests take their cases from the lists here, so a cell cannot
claim a judge that did not run.
"""

import re
import tempfile
from pathlib import Path

import weightferry
from support import family_samples, models, samples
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


def _model_type(name):
    sample = family_samples.by_name().get(name)
    return samples.about(sample)["model_type"] if sample else ALL_RECIPES[name][0]


def _judged_families(to):
    recipes = {
        "hf": ALL_RECIPES,
        "megatron": RECIPES | BRIDGE_RECIPES,
        "megatron-torch": IN_RANK_FILES,
        "nemo": [*NEMO_CLASSES, "maverick"],
    }
    sampled = family_samples.by_model_type() if to in ("hf", "megatron") else ()
    if to == "megatron-torch":
        sampled = {_model_type(case.model) for case in (*OF_MEGATRON_LM, *OF_BRIDGE)}
    return {*(ALL_RECIPES[recipe][0] for recipe in recipes.get(to, ())), *sampled}


_IDS = [number % 40 + 8 for number in models.IDS]  # within every vocabulary, and none of an image

_INTRODUCTION = """\
# Support

Which family converts to and from which format. `make support` writes this page from the code, with
one tiny model for each family, and a test keeps it true.

- **judged**: the real framework loads our output in `make test` and gives transformers' logits.
- **round trip**: it converts there and back to the same logits. The format's own page says what has
  been checked outside `make test`.
- A feature's name: the format cannot hold that feature of this model, and the run stops.
- **no**: the format has no class that builds this model.

`kimi_k2` has the class of `deepseek_v3`, and goes wherever that does. `megatron-legacy` needs
`--accept rope_theta` for a RoPE base other than 10,000, which only forks of that model apply.

"""


def _source(kind, folder):
    """A model of the family in float32, in which a scale that goes into a weight barely rounds."""
    if kind in FAMILIES:
        return models.save(folder, FAMILIES[kind], dtype=models.torch.float32)
    assert kind in family_samples.by_model_type(), f"{kind} has neither a recipe nor a sample"
    weightferry.convert(
        family_samples.by_model_type()[kind] / "expected_hf", folder, dtype="float32"
    )
    return folder


def _cell(source, logits, kind, to, scratch):
    try:
        weightferry.convert(
            source, scratch / "there", to, accept=models.accept_for(to), overwrite=True
        )
    except weightferry.RefusedError as refusal:
        if "--text-only" in str(refusal):
            return "`vision`"
        setting = re.search(r"(?:The model has|--accept) (\w+)", str(refusal))
        return f"`{setting[1]}`" if setting and setting[1] in FEATURES else "no"
    weightferry.convert(scratch / "there", scratch / "back", overwrite=True)
    assert models.error(models.logits(scratch / "back", _IDS), logits) < 1e-5, (kind, to)
    return "judged" if kind in _judged_families(to) else "round trip"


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
