"""transformers 4, which must read our configs to the same model as transformers 5 does."""

from judges import serving  # isort: skip

import torch
import transformers
import transformers.modeling_utils

assert transformers.__version__.startswith("4.")


@torch.no_grad()
def logits(folder, ids):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()(torch.tensor([ids])).logits[0].tolist()


def tokenize(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [dict(tokenizer(text)) for text in texts]


serving.serve(logits, tokenize)
