"""The embedding, and the norm after the last layer."""

from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule

EMBEDDING = "embedding.word_embeddings.weight"

RULES = [
    ShardedRule(EMBEDDING, "embedding", tp=ROWS),
    ShardedRule("embedding.position_embeddings.*", "positions", tp=COPIED),
    ShardedRule("per_layer_embedding.*", "layer_embedding", tp=ROWS),
    ShardedRule("per_layer_model_proj.*", "layer_embedding_projection", tp=ROWS),
    ShardedRule("per_layer_proj_norm.*", "layer_embedding_norm", tp=COPIED),
    ShardedRule("decoder.final_layernorm.*", "final_norm", tp=COPIED),
]
