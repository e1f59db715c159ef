"""The output layer. Reward models, critics and classifiers have their score head in its place."""

from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size

HEAD, SCORE_BIAS = "output_layer.weight", "output_layer.bias"

# Megatron has no setting for a score head. These are ms-swift's, with a task that we have added.
_SEQUENCE, _TOKEN = "seq_cls", "token_cls"


def _read_score_head(cfg: TypedConfig, features: Features) -> Values:
    task = cfg.raw("task_type")
    labels = features["num_labels"] or (task in (_SEQUENCE, _TOKEN) and cfg.get("num_labels", Size))
    if not labels:
        return {}
    return {
        "has_head": False,
        "tie_word_embeddings": False,
        "num_labels": labels,
        "score_each_token": task == _TOKEN if task else features.get("score_each_token", True),
    }


def score_arguments(a: Architecture) -> Values:
    """These are saved for a reader. No flag and no field of Bridge's config takes them."""
    task = _TOKEN if a.score_each_token else _SEQUENCE
    return {"task_type": task, "num_labels": a.num_labels} if a.num_labels else {}


SETTINGS = Derived(_read_score_head)  # after the setting that ties the head
RULES = [
    ShardedRule(HEAD, "head", tp=ROWS),
    ShardedRule("output_layer.*", "score", tp=COPIED),
]
