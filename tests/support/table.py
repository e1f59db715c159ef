"""Makes docs/support.md by converting a model of each family to each format and back.

`make support` runs it. The judged tests take their cases from the lists here, so a cell cannot
claim a judge that did not run.
"""

import re
import tempfile
from pathlib import Path

import weightferry
from support import models
from weightferry import formats
from weightferry.dialects.hf.families import by_model_type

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

_RECIPES = models.RECIPES | models.MORE_RECIPES
# The first recipe of each family stands for it.
FAMILIES = {kind: recipe for recipe, (kind, _) in reversed(_RECIPES.items())} | {
    "llama4": "maverick"
}
IN_RANK_FILES = [recipe for recipe in FAMILIES.values() if recipe in models.RECIPES]

_JUDGED = {
    "hf": _RECIPES,
    "megatron": models.RECIPES,
    "megatron-torch": IN_RANK_FILES,
    "nemo": [*NEMO_CLASSES, "maverick"],
}

_INTRODUCTION = """\
# Support

Which family converts to and from which format. `make support` writes this page from the code, with
one tiny model for each family, and a test keeps it true.

- **judged**: the real framework loads our output in `make test` and gives transformers' logits.
- **round trip**: it converts there and back to the same logits. The format's own page says what has
  been checked outside `make test`.
- A feature's name: the format cannot hold that feature of this model, and the run stops.

`kimi_k2` has the class of `deepseek_v3`, and goes wherever that does. `megatron-legacy` needs
`--accept rope_theta` for a RoPE base other than 10,000, which only forks of that model apply.

"""


def _cell(source, kind, to, scratch):
    try:
        weightferry.convert(
            source, scratch / "there", to, accept=models.accept_for(to), overwrite=True
        )
    except weightferry.RefusedError as refusal:
        setting = re.search(r"(?:The model has|--accept) (\w+)", str(refusal))
        return "`vision`" if "--text-only" in str(refusal) else f"`{setting[1]}`"
    weightferry.convert(scratch / "there", scratch / "back", overwrite=True)
    assert models.error(models.logits(scratch / "back"), models.logits(source)) < 1e-5, (kind, to)
    judged = any(_RECIPES[recipe][0] == kind for recipe in _JUDGED.get(to, ()))
    return "judged" if judged else "round trip"


def page():
    assert FAMILIES.keys() | {"kimi_k2", "mistral3"} == by_model_type().keys(), "no recipe"
    names = sorted((entry.name for entry in formats.ENTRIES), key=lambda n: (n == "cerebras", n))
    rows = [["Family", *(f"`{name}`" for name in names)], ["---"] * (len(names) + 1)]
    with tempfile.TemporaryDirectory() as scratch:
        for kind, recipe in sorted(FAMILIES.items()):
            source = models.save(Path(scratch, kind), recipe, dtype=models.torch.float32)
            rows.append([f"`{kind}`", *(_cell(source, kind, to, Path(scratch)) for to in names)])
    return _INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    models.transformers.logging.disable_progress_bar()
    PAGE.write_text(page())
