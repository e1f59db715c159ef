"""Takes a source through the stages that do not depend on a target."""

from dataclasses import replace
from functools import partial

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.mapping.typed_config import Corrections
from weightferry.model.architecture import FEATURES
from weightferry.options import SourceOptions, settings_in, several
from weightferry.pipeline.complete import base_model, complete
from weightferry.pipeline.input import Base, Input, Request
from weightferry.pipeline.read import read
from weightferry.pipeline.transform import transform
from weightferry.storage import Address, Location, is_address, locate
from weightferry.tensors import DType


def load(
    source: object, options: SourceOptions, *, or_adapter: bool = False, dtype: DType | None = None
) -> Input:
    """Reads, completes and transforms a source.

    Refusals are left in the findings, because `inspect` lists them where `convert` stops.

    `dtype` is that of the output. For float32, a trainer's master weights are taken.
    """
    findings = Findings(several(options.get("drop")), settings_in(options.get("accept")))
    place = locate(source) if is_address(source) else source
    config, base, tokenizer, lora = places = [
        locate(given) if is_address(given := options.get(name)) else None
        for name in ("config", "base", "tokenizer", "lora")
    ]
    base, lora = (place and runs.find(place, None, findings).location for place in (base, lora))
    described, base_folder = (
        _load_base(options.get("base") or "", base, findings) if base else (None, None)
    )
    request = Request(
        options=options,
        corrections=Corrections(options.get("set") or {}),
        vocab_size=options.get("vocab_size"),
        config=config,
        base=described,
        base_folder=base_folder,
        tokenizer=tokenizer,
        lora=lora,
        wants_masters=dtype is DType.float32,
    )
    locations = [each for each in (place, *places) if isinstance(each, Location)]
    found = read(place, request, locations, findings, or_adapter=or_adapter)
    return transform(complete(found))


def _load_base(
    address: Address, location: Location, findings: Findings
) -> tuple[Base | None, Location | None]:
    """The base if it has a family, and its folder if that has a Hugging Face config.

    Only its settings and side files are used, so its weights are never read.
    """
    reader = formats.detect(location).reader()
    if source := reader.read_without_weights(location, Findings()):
        if source.dialect.why_unknown(source.state, ReadOptions(), findings.copy()):
            return None, source.folder
        return base_model.from_config(reader, location, findings), source.folder
    loaded = load(address, {"accept": findings.accept})
    if loaded.findings.refusals:
        raise RefusedError(
            f"--base {location} needs a decision of its own. Convert it to hf first, and name the "
            "result as the base. That conversion says:\n" + "\n".join(loaded.findings.refusals)
        )
    for name, reason in loaded.findings.objected_to.items():
        if name not in FEATURES:  # this may be the only source that has a setting of that name
            findings.object_to(name, reason)
    model = loaded.require_family("--base")
    exported = partial(base_model.exported_config, model)  # few sources need it
    return Base(location, replace(model, weights={}), False, exported), None
