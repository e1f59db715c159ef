"""Lets the indexer of sparse attention run on a CPU, and choose as transformers does."""

import sys

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.experimental_attention_variant import dsa


def _in_float32(config, finish=TransformerConfig.__post_init__):
    """For speed it would round to 16 and 8 bits, which makes near ties fall the other way."""
    config.dsa_indexer_weights_proj_output_dtype = "fp32"
    config.dsa_indexer_weights_proj_use_quantization = False
    config.dsa_indexer_kpool_use_quantization = False
    finish(config)


def install():
    TransformerConfig.__post_init__ = _in_float32
    # This kernel turns both sides of a dot product alike, which changes nothing.
    real = dsa.rotate_activation
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("rotate_activation") is real:
            module.rotate_activation = lambda x: x
