"""Describes a model class of Megatron-Bridge that computes more than its common settings say."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.names import TEXT
from weightferry.dialects.megatron.sharding import ShardedRule
from weightferry.findings import Findings
from weightferry.mapping.settings import Setting, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.rope import RopeScaling

Rename = Callable[[str, Architecture], str]


class Nesting(NamedTuple):
    """Bridge's `ModelConfig` classes keep most settings in an inner config, `transformer`."""

    builder: str
    transformer: str = "megatron.bridge.models.transformer_config.TransformerConfig"
    outer_keys: Sequence[str] = ()  # the class's own keys that stay outside


class OpaqueNames(NamedTuple):
    """How a class stores a tower of transformers' own, whose weights no rule names."""

    # Each pair is a regular expression for a name, and what takes its place.
    to_bridge: Sequence[tuple[str, str]] = ()
    to_hf: Sequence[tuple[str, str]] = ()
    transposed: Sequence[str] = ()  # Bridge's names of the matrices that it has the other way round
    divided: Sequence[str] = ()  # those whose rows tensor-parallel ranks divide. They copy the rest


@dataclass(frozen=True, kw_only=True)
class Provider:
    """A provider or model config class. Only Bridge can build it, from `run_config.yaml`."""

    # The first is written, so it has its whole path. The last part of any selects this on reading.
    classes: Sequence[str]
    # Whether a model is written as this class. It must be false for what the plain classes hold.
    chosen_for: Callable[[Architecture], bool] = lambda a: False
    # For a model that the plain classes hold too: whether torch_dist has this class all the same.
    preferred_for: Callable[[Model], bool] = lambda model: False
    # For a class that several families share: whether this config is of this one.
    recognises: Callable[[TypedConfig], bool] = lambda cfg: True
    # The Hugging Face `model_type` that the class implies.
    family: Callable[[Architecture], str | None] = lambda a: None

    # These are read after the common settings and written over them.
    settings: Sequence[Setting] = ()
    # Keys that the common settings neither read nor write, since the class has its own meaning.
    own_keys: Sequence[str] = ()
    # The last parts of the names of the layer specs that it may have, beside the stock ones.
    layer_specs: Sequence[str] = ()
    nesting: Nesting | None = None  # if the class that is written has an inner config
    # Writes keys that are no features, such as token ids or a tower's config, and reads them back
    # as those of Hugging Face. Unlike `settings`, it takes no part in what the class can hold.
    more_config: Callable[[Model], Values] = lambda model: {}
    hf_config: Callable[[TypedConfig, Architecture], Values] = lambda cfg, a: {}

    # For a class that makes two layers of each, 2N and 2N+1: the letter of layer N's mixer in
    # `hybrid_layer_pattern`. Settings and rules see the plain numbers.
    mixer_letter: Callable[[Architecture, int], str] | None = None
    # The common settings that the letters of the mixers imply, when such a pattern is read.
    of_letters: Callable[[str], Values] = lambda letters: {}

    rules: Sequence[ShardedRule] = ()  # ahead of the common rules
    # Last changes to a name before it is stored, and their inverse. Neither sees `prefix`.
    to_stored: Rename = lambda name, a: name
    from_stored: Rename = lambda name, a: name
    # Whether only torch_dist has those changes. A rank's file has the names of the modules.
    renames_only_torch_dist: bool = False
    # Whether torch_dist stacks the layers. A pattern or a mix of MLPs and experts never does.
    stacks_layers: Callable[[Architecture], bool] = lambda a: True

    # The kinds of RoPE scaling that it has settings for, but ignores or rejects.
    lacks_scalings: tuple[type[RopeScaling], ...] = ()
    # The parallel sizes that it takes no other value than 1 for, by the names of our options.
    lacks_parallelism: Sequence[str] = ()
    # The class that computes the same under tensor parallelism, if this one cannot run there.
    with_tensor_parallelism: "Provider | None" = None

    # A statement that corrects `model`, the list that Bridge has loaded, where no setting can.
    after_loading: Callable[[Architecture], str] = lambda a: ""
    # Where the class departs from the model. The second argument says whether it is being written.
    warnings: Callable[[Architecture, bool], Iterable[str]] = lambda a, writing: ()
    # Objects to a model that it would run otherwise than transformers, for no feature's sake.
    objections: Callable[[Model, Findings], None] = lambda model, findings: None
    # Reports where a source may have run otherwise than its config says. The last argument says
    # whether it was trained.
    report_on_source: Callable[[Architecture, Findings, bool], None] = post_norms.report_on_source

    tower: tuple[str, ...] = ()  # the prefixes of its towers' tensors, in the rules and as stored
    opaque: OpaqueNames | None = None  # unless `rules` name those tensors

    @property
    def prefix(self) -> str:
        """Of the language model's tensors."""
        return TEXT if self.tower else ""

    @property
    def doubles_layers(self) -> bool:
        return self.mixer_letter is not None

    @property
    def title(self) -> str:
        return self.classes[0].rpartition(".")[2]
