"""What Meta's, Mistral's and torchtitan's checkpoints share as they become a model."""

from dataclasses import replace
from typing import ClassVar

from weightferry.dialects.hf import config
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.dialects.hf.spelling import DTYPE_KEYS
from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.dialects.native import names
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import read_weights
from weightferry.mapping.settings import Fixed, Table
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, params
from weightferry.model.edits import edit_weights
from weightferry.state_dict import StateDict


class Native(Dialect):
    """Reads tensors under Meta's names. The subclasses know where the settings are."""

    without_settings: ClassVar[str]  # what to say after the folder's name if nothing describes it

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        """From a Hugging Face config, or else from the base model."""
        if config.NAME in state.configs:
            model = HuggingFace().read_config(state, options, findings)
            # The weights have a type of their own.
            kept = {key: value for key, value in model.hf_config.items() if key not in DTYPE_KEYS}
            return replace(model, hf_config=kept)
        if options.base is None:
            raise UsageError(f"{state.where} {self.without_settings}")
        cfg = TypedConfig({}, "--base", findings, options.corrections)
        return Model(Table(Fixed(**options.base.features())).architecture(cfg), {}, state.files)

    def read_back(self, model: Model) -> Architecture:
        """Nothing is written under these names, so `--base` has nothing to restore."""
        return model.architecture

    def write(self, model: Model, findings: Findings) -> StateDict:
        raise NotImplementedError


def with_weights(model: Model, state: StateDict, findings: Findings, *, interleaved: bool) -> Model:
    """`interleaved` says whether the stored queries and keys have RoPE's rows in pairs.

    They are put in the order that the model's own settings have, so that every target gets what it
    would get from the same model in Hugging Face's form.
    """
    a = model.architecture
    inventory = Inventory(state.where, state.tensors, findings, state.stored_names)
    if buffers := [name for name in state.tensors if name.endswith(names.BUFFERS)]:
        findings.skip(f"buffers that the model computes for itself, such as {min(buffers)}")
        for name in buffers:
            inventory.take(name)
    weights = read_weights(names.RULES, inventory, a)
    for name in names.HEADS if a.tie_word_embeddings else ():
        inventory.take_tied_head(name, weights[params.EMBEDDING])
    inventory.close()
    stored = a.replace(rope_interleaved=interleaved)
    return replace(model, weights=edit_weights(weights, stored, a, findings))
