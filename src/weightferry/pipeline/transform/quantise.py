"""`--dtype fp8` and `--dtype mxfp4`: chooses the stored tensors that a codec then encodes."""

from dataclasses import replace

from weightferry import codecs
from weightferry.codecs import Quantisation, fp8, mxfp4
from weightferry.dialects.interface import Dialect
from weightferry.errors import RefusedError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.pipeline.transform.dtype import Scheme
from weightferry.state_dict import StateDict
from weightferry.tensors import DType, Reader, Tensor
from weightferry.tensors.arithmetic import Formula, Loaded, cast, load
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.quantised import Quantised
from weightferry.tensors.tensor import Shape, origins


class _Marked(Quantised):
    """A matrix that may be quantised, so that it can be found in the tensor that stores it."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: Tensor, scheme: Scheme, dtype: DType) -> None:
        super().__init__(matrix.shape, scheme)
        self.matrix, self.dtype = matrix, dtype

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        cast(self.matrix, self.dtype).fill(start, out, reader)

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        return load(self.matrix, start, shape, reader)

    # Its views are the ordinary ones, which `origins` sees through.
    permute, _narrow, _reshape = Tensor.permute, Tensor._narrow, Tensor._reshape


def before_edits(model: Model, source: Quantisation | None, findings: Findings) -> Model:
    """Keep computed matrices in float32, so that they are rounded only by quantising."""
    if source:
        source.leave_activation_scales(findings)
    matrices = model.weights_used_as("matrix").items()
    computed = {w: cast(t, DType.float32) for w, t in matrices if isinstance(t, Formula)}
    return replace(model, weights=model.weights | computed)


def write(model: Model, scheme: Scheme, dialect: Dialect, findings: Findings) -> StateDict:
    """The model under the dialect's names, with codes and scales in the place of its matrices."""
    matrices = model.weights_used_as("matrix")
    dtypes = {tensor.dtype for tensor in matrices.values()}
    common = dtypes.pop() if len(dtypes) == 1 else DType.float32  # so that any can be fused
    marked = {w: _Marked(t, scheme, common) for w, t in matrices.items()}
    plain = replace(model, weights=model.weights | marked).dtype
    others = {w: cast(t, plain) for w, t in model.weights.items() if isinstance(t, Quantised)}
    state = dialect.write(replace(model, weights=model.weights | others | marked), findings)

    tensors, transposed = dict(state.tensors), {}
    for name, tensor in state.tensors.items():
        origin, is_transposed = next(origins(tensor))
        if isinstance(origin, _Marked):
            transposed[name] = is_transposed
            tensors[name] = origin.matrix if origin is tensor else tensor
    if scheme == "mxfp4":
        chosen = _for_mxfp4(state, findings)
    else:
        chosen = _for_fp8(tensors, transposed, plain, findings)
    tensors |= {name: cast(tensors[name], plain) for name in transposed.keys() - chosen}
    encode = mxfp4.encode if scheme == "mxfp4" else fp8.encode
    return codecs.encoded(state, *encode(tensors, chosen))


def _for_mxfp4(state: StateDict, findings: Findings) -> set[str]:
    if any(file.values.get("model_type") != mxfp4.MODEL_TYPE for file in state.configs.values()):
        raise RefusedError(
            "--dtype mxfp4 writes only the experts of GPT-OSS, since loaders read it for no other "
            "family. Choose --dtype fp8."
        )
    findings.note(
        "Quantised the experts' matrices to MXFP4, with one scale for each 32 values. This loses "
        "precision, unless the values came from MXFP4."
    )
    return set(filter(mxfp4.is_expert_matrix, state.tensors))


def _for_fp8(
    tensors: dict[str, Tensor], transposed: dict[str, bool], plain: DType, findings: Findings
) -> set[str]:
    """`transposed` has the stored tensors that hold matrices."""
    chosen = {name for name in transposed if len(tensors[name].shape) == 2 and not transposed[name]}
    if kept := [name for name in transposed if name not in chosen]:
        reason = (
            "this family stores them stacked or transposed, and transformers does not apply FP8 "
            "scales to such matrices on every device"
        )
        if not chosen:
            raise RefusedError(
                f"--dtype fp8 cannot hold {some(kept, 1)}: {reason}. Choose --dtype bfloat16."
            )
        findings.note(f"Kept {some(kept, 1)} in {plain}: {reason}.")
    findings.note(
        "Quantised the layers' matrices to FP8, with one scale for each block of 128 x 128. This "
        "loses precision, unless the values came from FP8."
    )
    if any(size > 128 and size % 128 for name in chosen for size in tensors[name].shape):
        findings.warn(
            "Some matrices have a size that is no multiple of 128, and transformers may refuse "
            "to load those without a GPU (with dequantize=True). To run the output on a CPU, "
            "convert it again with --dtype bfloat16."
        )
    return chosen
