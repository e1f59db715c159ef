"""A model's parameters as transformers 5 holds them in memory, which is how an optimizer has them.

They differ from the stored tensors: some have other names, some are fused, and all have an order.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from weightferry.containers.documents import Document
from weightferry.errors import RefusedError, show
from weightferry.formats.trainers.optimizer.outlines import OUTLINES, Outline
from weightferry.tensors import Tensor, concat, stack

HEAD = "lm_head.weight"

_EXPERT = re.compile(r"(.+\.(mlp|mixer)\.experts)\.(\d+)\.(\w+)\.weight")
# For each matrix of a stored expert: the fused parameter, and its place among those in that.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
_CONVOLUTION = re.compile(r"(.+\.self_attn)\.([qkv])_conv1d\.weight")
_TABLE_SHARD = re.compile(r"(.+\.ngram_embedding)\.shard_(\d+)\.weight")
_STACKED = re.compile(r"(.+\.mlp\.experts\.)(gate_up|down)_proj")
_BUFFER = re.compile(
    r"\.(e_score_correction_bias|tid2eid|layer_scalar|std_(bias|scale)|(in|out)put_(min|max)|"
    r"layer_multipliers|ngram_heads_\w+)$"
)
_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.(.+)")
_PREDICTION = re.compile(r"(model\.)?mtp[._]")
_KEYS_AND_VALUES = ("self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.")
# Trainer applies no weight decay to these.
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)")
_UNKNOWN = Outline("", OUTLINES["mixtral"].renames)

_Tree = dict[str, "_Tree"]


class _Place(NamedTuple):
    """Where a stored tensor lies in a parameter."""

    name: str
    expert: int | None = None
    part: int | None = None  # its number among tensors that are joined along their rows


class Parameters:
    """Those of the model that `config` describes."""

    def __init__(self, config: Document) -> None:
        self._type = str(config.get("model_type"))
        self._outline = OUTLINES.get(self._type, _UNKNOWN)
        text = config.get("text_config")
        self._text: Mapping[str, Any] = text if isinstance(text, dict) else config

    @property
    def are_known(self) -> bool:
        return self._outline is not _UNKNOWN

    def fused(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors under their names in memory."""
        parts: dict[str, dict[Any, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        for key, tensor in stored.items():
            name, expert, part = self._place_of(key)
            parts[name][expert][part or 0] = (
                tensor.permute(0, 2, 1) if self._is_transposed(key, stored) else tensor
            )
        tensors = {}
        for name, experts in parts.items():
            joined = [concat([t for _, t in sorted(experts[e].items())]) for e in sorted(experts)]
            tensors[name] = joined[0] if None in experts else stack(joined)
        return tensors

    def as_stored(
        self, tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor], where: object
    ) -> dict[str, Tensor]:
        """An optimizer's tensors under the names of the stored weights."""
        places = {key: _Place(key) if key in tensors else self._place_of(key) for key in weights}
        found, ends = {}, Counter[tuple[str, int | None]]()
        for key in sorted(weights, key=lambda key: places[key].part or 0):
            name, expert, part = places[key]
            if (tensor := tensors.get(name)) is None:
                continue
            misfit = RefusedError(f"{where}: the optimizer's {name} does not hold {key}.")
            if expert is not None:
                if len(tensor.shape) != 3 or expert >= tensor.shape[0]:
                    raise misfit
                tensor = tensor.narrow(0, expert, 1).reshape(tensor.shape[1:])
            if part is not None:
                start, rows = ends[name, expert], weights[key].shape[0]
                if start + rows > tensor.shape[0]:
                    raise misfit
                tensor, ends[name, expert] = tensor.narrow(0, start, rows), start + rows
            # transformers 4 had the experts in memory as they are stored.
            if self._is_transposed(key, weights) and not self._is_transposed(key, tensors):
                tensor = tensor.permute(0, 2, 1)
            found[key] = tensor
        if unknown := tensors.keys() - {place.name for place in places.values()}:
            raise RefusedError(
                f"{where}: the optimizer has state for {min(unknown)}, but no weight."
            )
        return found

    def name_of(self, key: str) -> str:
        """The name in memory of the parameter that holds a stored tensor."""
        return self._place_of(key).name

    def is_trained(self, name: str) -> bool:
        """Not a buffer, nor one of the unused tensors in a layer that shares keys and values."""
        depth, shared = self._text.get("num_hidden_layers"), self._text.get("num_kv_shared_layers")
        layer = _LAYER.fullmatch(name)
        if layer and depth and shared and int(layer[1]) >= depth - shared:
            return not (_BUFFER.search(name) or layer[2].startswith(_KEYS_AND_VALUES))
        return not _BUFFER.search(name)

    def is_numbered(self, name: str) -> bool:
        """ERNIE's router bias gets no gradient, but `from_pretrained` gives it to the optimizer."""
        return self.is_trained(name) or ".moe_statics." in name

    def is_of_prediction_layer(self, name: str) -> bool:
        """Checkpoints have these layers, but transformers does not build them."""
        layer, depth = _LAYER.fullmatch(name), self._text.get("num_hidden_layers")
        is_beyond = layer and isinstance(depth, int) and int(layer[1]) >= depth
        return bool(is_beyond or _PREDICTION.match(name))

    def in_order(self, names: Iterable[str], where: object) -> list[str]:
        """The parameters among these names in memory, as `named_parameters` lists them."""

        def places(name: str) -> list[int]:
            tree, found = self._tree, []
            if name.partition(".")[0] not in tree:  # the bare class has no prefix
                tree = next(iter(tree.values()), {})
            for part in name.split("."):
                if part.isdecimal():
                    found.append(int(part))
                elif part in ("weight", "bias"):
                    found.append(-2 if part == "weight" else -1)
                elif part in tree:
                    found.append(list(tree).index(part))
                    tree = tree[part]
                else:
                    raise RefusedError(
                        f"{where}: Trainer numbers the parameters in its optimizer.pt, and "
                        f"weightferry does not know the place of {name} in a model of the type "
                        f"{show(self._type)}."
                    )
            return found

        return sorted(filter(self.is_numbered, names), key=places)

    def in_groups(self, names: Collection[str]) -> tuple[list[str], list[str]]:
        """Trainer's two groups: the parameters with weight decay, and those without."""
        norms = set(self._outline.layer_norms)
        spared = {n for n in names if _NOT_DECAYED.search(n.lower()) or norms & {*n.split(".")}}
        return [n for n in names if n not in spared], [n for n in names if n in spared]

    @cached_property
    def _tree(self) -> _Tree:
        path: list[_Tree] = [{}]
        for word, opens in re.findall(r"(\w+|\))(\(?)", self._outline.parts):
            if word == ")":
                path.pop()
            else:
                path[-1][word] = {}
                path += [path[-1][word]] if opens else []
        return path[0]

    def _place_of(self, key: str) -> _Place:
        if _PREDICTION.match(key):
            return _Place(key)
        for old, new in self._outline.renames.items():
            key = re.sub(old, new, key)
        if (match := _EXPERT.fullmatch(key)) and match[4] in _FUSED:
            # The experts of a `mixer` have no gate to be fused with.
            name, part = (match[4], 0) if match[2] == "mixer" else _FUSED[match[4]]
            return _Place(f"{match[1]}.{name}", int(match[3]), part)
        if match := _CONVOLUTION.fullmatch(key):
            return _Place(f"{match[1]}.conv1d.weight", None, "qkv".index(match[2]))
        if match := _TABLE_SHARD.fullmatch(key):
            return _Place(f"{match[1]}.weight", None, int(match[2]))
        return _Place(key)

    def _is_transposed(self, key: str, among: Mapping[str, Tensor]) -> bool:
        """Qwen3-VL's releases store the matrices of the experts with their inputs first."""
        if self._type != "qwen3_vl_moe" or not (match := _STACKED.fullmatch(key)):
            return False
        gate_up, down = among.get(f"{match[1]}gate_up_proj"), among.get(f"{match[1]}down_proj")
        return bool(gate_up and down and gate_up.shape[1:2] != (2 * down.shape[-1],))
