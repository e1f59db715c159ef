"""A parallel layout: which rank holds which layers and experts, and whether it fits a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import lcm

from weightferry.errors import UsageError
from weightferry.mapping.settings import Values
from weightferry.model import Architecture

MOST_RANKS = 65536


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor, pipeline, virtual pipeline, expert and expert tensor parallelism."""

    tp: int = 1
    pp: int = 1
    vp: int = 1
    ep: int = 1
    etp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    def processes(self) -> int:
        """The fewest that can run it."""
        return lcm(self.tp, self.etp * self.ep) * self.pp

    def ranks(self) -> Iterator[tuple[int, int]]:
        """The tensor and expert ranks that occur together in a stage: one file for each pair."""
        count = self.processes() // self.pp
        pairs = ((rank % self.tp, rank // self.etp % self.ep) for rank in range(count))
        return iter(sorted(set(pairs)))

    def folder(self, tp_rank: int, stage: int, ep_rank: int) -> str:
        stage_part = f"_{stage:03d}" if self.pp > 1 else ""
        expert_part = f"_{ep_rank:03d}" if self.ep > 1 else ""
        return f"mp_rank_{tp_rank:02d}{stage_part}{expert_part}"

    def chunks(self) -> list[tuple[int, int]]:
        """(stage, virtual stage) in the order of the layers."""
        return [(stage, virtual) for virtual in range(self.vp) for stage in range(self.pp)]

    def layers_per_stage(self, layers: int) -> list[int] | None:
        """None if the layers do not divide."""
        ends = [self.first_stage_layers, self.last_stage_layers]
        given = [count for count in ends if count is not None]
        stages, rest = self.pp - len(given), layers - sum(given)
        if (given and self.pp < 2) or rest < stages or (rest % stages if stages else rest):
            return None
        counts = [rest // stages if stages else 0] * self.pp
        for end, count in zip((0, -1), ends, strict=True):
            counts[end] = counts[end] if count is None else count
        return counts if all(count > 0 and count % self.vp == 0 for count in counts) else None

    def with_doubled_layers(self) -> "Layout":
        """The same stages, for a model that has two layers in the place of each."""
        first, last = (n and 2 * n for n in (self.first_stage_layers, self.last_stage_layers))
        return replace(self, first_stage_layers=first, last_stage_layers=last)

    def needs_sequence_parallel(self, a: Architecture) -> bool:
        """Megatron refuses to train experts under tensor parallelism without it."""
        return a.num_experts > 0 and self.tp > 1

    def sizes(self, *, experts: bool) -> dict[str, int]:
        dense = {"tp": self.tp, "pp": self.pp, "vp": self.vp}
        return dense | ({"ep": self.ep, "etp": self.etp} if experts else {})

    def arguments(self, *, experts: bool) -> Values:
        return {
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "num_virtual_stages_per_pipeline_rank": self.vp if self.vp > 1 else None,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp if experts else None,
            "decoder_first_pipeline_num_layers": self.first_stage_layers,
            "decoder_last_pipeline_num_layers": self.last_stage_layers,
        }

    def require_fit(self, a: Architecture, *, legacy_model: bool) -> None:
        """Refuse a layout that Megatron could not run, and name the nearest that it could."""
        _require("tp", self.tp, *_tensor_sizes(a, legacy_model=legacy_model))
        self._require_experts_fit(a)
        self._require_stages_fit(a, legacy_model=legacy_model)

    def _require_experts_fit(self, a: Architecture) -> None:
        if self.ep > 1 and not a.num_experts:
            raise UsageError("--ep is for a mixture of experts, and this model has none.")
        _require("ep", self.ep, lambda ep: a.num_experts % ep == 0, f"{a.num_experts} experts")
        if width := a.num_experts and a.moe_intermediate_size:
            # Ranks that differ only in their expert slice would share one file name.
            subject = f"the expert width of {width} and --tp {self.tp}"
            _require("etp", self.etp, lambda etp: width % etp == self.tp % etp == 0, subject)

        if a.num_experts and a.mlp_bias and self.etp > 1:
            raise UsageError("Megatron cannot divide experts that have biases. Pass --etp 1.")

    def _require_stages_fit(self, a: Architecture, *, legacy_model: bool) -> None:
        layers = a.num_hidden_layers
        if self.vp > 1 and self.pp == 1:
            raise UsageError("--vp needs --pp 2 or more: virtual stages interleave real ones.")
        if self.vp > 1 and a.has_single_blocks:
            raise UsageError("Virtual stages are not written for a hybrid model. Leave --vp out.")
        ends = self.first_stage_layers, self.last_stage_layers
        if legacy_model and any(ends):
            raise UsageError("The legacy model has only even stages. Use --to megatron-torch.")
        subject = f"{layers} layers" + (", given those of the end stages" if any(ends) else "")

        # Such a layer takes its choice of tokens from an earlier one, which must be in its stage.
        if sharing := set(a.shared_index_layers):
            subject += " into stages that each begin with an indexer"

        # Only the first stage has the ids of the tokens and the tower's outputs.
        fed = len(a.deepstack_vision.deepstack_visual_indexes) if a.deepstack_vision else 0
        first = max([fed, *(layer + 1 for layer in a.hash_routed_layers)])
        if first > 1:
            needed = "take the tower's outputs" if fed else "route by the ids of the tokens"
            subject += f", so that the first stage has the {first} layers that {needed}"

        def stages_fit(pp: int, vp: int = 1) -> bool:
            counts = Layout(1, pp, vp, 1, 1, *ends).layers_per_stage(layers)
            starts = list(accumulate(count // vp for count in (counts or []) * vp))
            return counts is not None and sharing.isdisjoint(starts) and starts[0] >= first

        uneven = " Uneven stages take --first-stage-layers and --last-stage-layers."
        _require("pp", self.pp, stages_fit, subject, uneven)
        _require("vp", self.vp, lambda vp: stages_fit(self.pp, vp), f"each stage of {subject}")


def _tensor_sizes(a: Architecture, *, legacy_model: bool) -> tuple[Callable[[int], bool], str]:
    """Whether a number of tensor-parallel ranks fits the model, and what it must divide."""
    heads, groups = a.num_attention_heads, a.num_key_value_heads
    # Gemma 4's layers without a window have their own numbers.
    full_groups = a.num_global_key_value_heads or groups
    subject = f"{heads} heads in {groups} groups"
    if full_groups != groups:
        subject += f", or {full_groups} in layers without a window"
    others = dict(_other_divided_sizes(a))
    sizes = [heads, *(size for each in others.values() for size in each)]
    if not a.kv_lora_rank:  # the rows of linear_qkv
        queries = heads * (2 if a.attention_output_gate else 1)
        sizes.append((queries + 2 * groups) * a.head_dim)
        sizes.append((queries + 2 * full_groups) * (a.global_head_dim or a.head_dim))
    splits_groups = not (legacy_model or a.qk_norm_across_heads)

    def fits(tp: int) -> bool:
        each = (n % tp == 0 or (tp % n == 0 and splits_groups) for n in (groups, full_groups))
        return all(each) and all(size % tp == 0 for size in sizes)

    *first, last = subject, *others
    return fits, f"{', '.join(first)} and {last}" if first else last


def _other_divided_sizes(a: Architecture) -> Iterator[tuple[str, list[int]]]:
    """What tensor-parallel ranks divide beside the attention's heads, in words and in numbers."""
    if a.kv_lora_rank:
        rows = [size for size in (a.q_lora_rank, a.kv_lora_rank + a.rotary_dim) if size]
        yield f"the latent attention's {' and '.join(map(str, rows))} rows", rows
    if a.num_nextn_predict_layers:
        yield f"the prediction layer's width of {a.hidden_size}", [a.hidden_size]
    if a.linear_attention_layers:
        keys, values = a.linear_num_key_heads, a.linear_num_value_heads
        yield f"the delta nets' {keys} key heads", [keys, values]
    if a.kimi_delta_layers:
        yield f"the delta nets' {a.linear_num_heads} heads", [a.linear_num_heads]
    if a.mamba_layers:
        yield f"Mamba's {a.mamba_num_groups} groups", [a.mamba_num_groups, a.mamba_num_heads]
    if width := a.hidden_size_per_layer_input * a.num_hidden_layers:
        tokens = a.vocab_size_per_layer_input
        yield f"the {tokens} by {width} embedding of the layers", [tokens, width]
    if tower := a.deepstack_vision:
        heads, width = tower.num_heads, tower.intermediate_size
        yield f"the tower's {heads} heads and width of {width}", [heads, width]
    if shared := a.shared_expert_intermediate_size:
        yield f"the shared expert's width of {shared}", [shared]
    if not a.num_experts or a.dense_layers:
        yield f"the MLP width of {a.intermediate_size}", [a.intermediate_size]


def _require(
    option: str, size: int, fits: Callable[[int], bool], subject: str, hint: str = ""
) -> None:
    if not fits(size):
        below = next(filter(fits, range(size - 1, 0, -1)), None)
        above = next(filter(fits, range(size + 1, size + 1024)), None)
        nearest = " or ".join(f"--{option} {n}" for n in (below, above) if n)
        way_out = f" The nearest that does: {nearest}." if nearest else ""
        raise UsageError(f"--{option} {size} does not divide {subject}.{way_out}{hint}")
