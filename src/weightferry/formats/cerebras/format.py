"""The Cerebras format, as one release writes it. Each reads every release."""

from dataclasses import dataclass

from msgspec.structs import replace

from weightferry.containers.documents import Document, yaml_bytes
from weightferry.errors import UsageError, suggestion
from weightferry.formats import side_files, sidecar
from weightferry.formats.cerebras import fields, mdl, mup, names, params, reader, settings, training
from weightferry.formats.cerebras.releases import NEWEST, RELEASES, Release
from weightferry.formats.interface import Format, Output, ReadOptions, Source, WriteOptions
from weightferry.model import Architecture, Findings, Model
from weightferry.model.restating import losses
from weightferry.model.settings import Values
from weightferry.model.stated import Stated, show
from weightferry.plan import OutputFile
from weightferry.storage import Location

WEIGHTS, PARAMS = "model.mdl", "params.yaml"


@dataclass(frozen=True)
class Cerebras(Format):
    asked: Release | None = None  # without one, the source's is detected and the newest written

    read_options = frozenset({"config"})
    write_options = frozenset({"model"})
    config_name = PARAMS

    @property
    def release(self) -> Release:
        return self.asked or NEWEST

    def named(self, name: str) -> Format:
        return Cerebras(NEWEST if name == "cs-current" else Release.parse(name))

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        return reader.read(location, self.asked, options, findings)

    def read_config(self, file: Location, options: ReadOptions, findings: Findings) -> Model:
        return reader.read_config(file, self.asked, options, findings)

    def read_back(self, model: Model, options: WriteOptions) -> Architecture:
        return _held(model, self.release)

    def raise_objections(self, model: Model, findings: Findings) -> None:
        ours, held = model.architecture, _held(model, self.release)
        later = [release for release in RELEASES if release > self.release]
        for name in losses(ours, held):
            able = (r for r in later if name not in losses(ours, _held(model, r)))
            if first := next(able, None):
                findings.object_to(
                    name,
                    f"The model has {name} = {show(getattr(ours, name))}, which {self.release} "
                    f"cannot hold: it would have {show(getattr(held, name))}. The first release "
                    f"that can is {first}.",
                )

    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        document = self._params(model, _family(model, options.model), findings)
        files = [
            OutputFile(PARAMS, yaml_bytes(document)),
            *side_files.lay_out(model.files),
            mdl.lay_out(WEIGHTS, *names.write(model, self.release), self.release),
        ]
        loader = "cerebras.pytorch" if self.release >= (2, 2) else "cerebras_pytorch"
        path = f"{destination}/{WEIGHTS}"
        how = f"{loader if self.release >= (2, 0) else 'torch'}.load({path!r})"
        return Output(files, how, sidecar.NAME)

    def _params(self, model: Model, family: str, findings: Findings) -> Document:
        """In the flat layout, which every release reads and which needs no trainer's settings."""
        a, source = model.architecture, _source(model)
        values = settings.write(a, self.release, source)
        values |= training.write(model, _native(model), self.release, findings)
        if fields.accepts(self.release, "name"):
            values["name"] = family
        document = {"model": params.nested(values)}
        if (ratio := mup.width_ratio(a, source)) and "output_logits_scale" in values:
            document["optimizer"] = {"adjust_learning_rate": {mup.LEARNING_RATE_SCALE: 1 / ratio}}
        return document


def _native(model: Model) -> Values:
    return model.native_settings.get(reader.ECOSYSTEM, {})


def _source(model: Model) -> Stated:
    return Stated(_native(model), "the source's params")


def _held(model: Model, release: Release) -> Architecture:
    ours = model.architecture
    written = Stated(settings.write(ours, release, _source(model)), "the output")
    held = settings.read(written, release)
    same_rows = (held.head_dim, held.rotary_dim) == (ours.head_dim, ours.rotary_dim)
    if held.positions == "rope" and same_rows:  # several fractions give the same number of rows
        return replace(held, partial_rotary_factor=ours.partial_rotary_factor)
    return held


def _family(model: Model, asked: str | None) -> str:
    a = model.architecture
    if asked is not None and asked.lower() not in settings.FAMILIES:
        raise UsageError(
            f"The Model Zoo has no model {asked!r}.{suggestion(asked.lower(), settings.FAMILIES)} "
            f"--model takes {', '.join(settings.FAMILIES)}."
        )
    fitting = {
        "gpt2": a.positions == "learned",
        "mixtral": a.num_experts,
        "gemma2": a.post_norms,
        "mistral": a.sliding_window or model.family == "mistral",
    }
    return (asked or next((name for name, fits in fitting.items() if fits), "llama")).lower()


CEREBRAS = Cerebras()
