"""Lets megatron-core import and run without a GPU. Nothing here touches a model's arithmetic or
the reading of a checkpoint. Import it before anything from `megatron` or `nemo`."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
import typing
import warnings
from unittest.mock import MagicMock

os.environ.update(
    CUDA_DEVICE_MAX_CONNECTIONS="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    TOKENIZERS_PARALLELISM="false",
    TORCHDYNAMO_DISABLE="1",
    WANDB_MODE="disabled",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import torch._dynamo
import torch.distributed as dist
import transformers.modeling_utils  # noqa: F401  (must first see which packages are really there)
import typing_extensions

# Recent releases declare Python 3.12, and use these two features of it.
typing.override = typing_extensions.override
warnings.warn = lambda *args, **kwargs: None

# The only flags that the CPU forces on Megatron-LM.
MEGATRON_FLAGS = [
    "--distributed-backend=gloo",  # NCCL needs GPUs
    "--use-cpu-initialization",
    "--no-gradient-accumulation-fusion",  # the rest turn off CUDA kernels
    "--no-masked-softmax-fusion",
    "--no-rope-fusion",
]

NEEDED_BY_BRIDGE = (
    *("transformer_engine", "modelopt", "fla", "datasets", "PIL", "torchvision", "wandb"),
    *("nvidia_resiliency_ext", "torch.utils.tensorboard"),
)


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_") or cls.__module__ != __name__:
            raise AttributeError(name)
        return unused_class(name)


def unused_class(name):
    """Can be subclassed, called or used as a decorator, and does nothing."""
    members = {
        "__init__": lambda self, *args, **kwargs: None,
        "__call__": lambda self, *args, **kwargs: args[0] if args and callable(args[0]) else self,
        "__class_getitem__": classmethod(lambda cls, item: cls),
    }
    return _Anything(name, (), members)


class Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, unused_class(name))
        return getattr(self, name)


class _PlaceholderFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self._prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """For what a framework imports but never uses to load a model."""
    sys.meta_path.insert(0, _PlaceholderFinder(packages))


def without_triton():
    torch.utils._triton.has_triton_package()  # torch caches the true answer first
    for name in ("", ".language", ".language.extra", ".language.extra.libdevice"):
        spec = importlib.machinery.ModuleSpec(f"triton{name}", None)
        sys.modules[spec.name] = MagicMock(__version__="3.5.0", __path__=[], __spec__=spec)


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: self


def _on_cpu(factory):
    def make(*args, **kwargs):
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cuda.set_device = lambda *args, **kwargs: None
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *args: None
torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
torch.cuda.set_rng_state = torch.Tensor.record_stream = lambda *args, **kwargs: None
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(major=9, minor=0)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _Stream
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
for _name in ("tensor", "ones", "zeros", "empty", "arange"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))

_init_process_group, _all_to_all = dist.init_process_group, dist.all_to_all_single


def join_process_group(*args, **kwargs):
    """Through a file and the loopback interface, whatever the caller asks for."""
    if not dist.is_initialized():
        store = f"file://{os.environ['JUDGE_SCRATCH']}/store{len(_groups_made)}"
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _groups_made.append(store)
        _init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)


def _all_to_all_with_lists(*args, **kwargs):
    """The expert dispatcher makes lists of its split sizes only for CUDA tensors."""
    plain = {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in kwargs.items()
    }
    return _all_to_all(*args, **plain)


def _all_gather_unevenly(parts, part, group=None, real=dist.all_gather, **options):
    """Gloo, unlike NCCL, takes only parts of one size. So does its `reduce_scatter`."""
    if all(place.shape == part.shape for place in parts):
        return real(parts, part, group, **options)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    for rank, place in zip(ranks, parts, strict=True):
        if rank == dist.get_rank():
            place.copy_(part)
        dist.broadcast(place, rank, group)
    return None


def _reduce_scatter_unevenly(part, parts, group=None):
    whole = torch.cat(parts)
    dist.all_reduce(whole, group=group)
    part.copy_(whole.split([len(each) for each in parts])[dist.get_rank(group)])


_groups_made = []
dist.all_gather, dist.reduce_scatter = _all_gather_unevenly, _reduce_scatter_unevenly
dist.init_process_group, dist.all_to_all_single = join_process_group, _all_to_all_with_lists


def type_as_on_gpu(tensor, *args, real=torch.Tensor.type, **kwargs):
    """For `Tensor.type`: the mixed-precision optimizers take parameters by that name."""
    found = real(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


class TorchWithoutCuda:
    """Takes the place of `torch` in a module that calls `torch.device("cuda", ...)`."""

    device = staticmethod(lambda *args: torch.device("cpu"))

    def __getattr__(self, name):
        return getattr(torch, name)


def patch_megatron():
    """Call once any stand-ins are in place."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    rotary_pos_embedding.torch = TorchWithoutCuda()
    CudaRNGStatesTracker.fork = lambda self, *args, **kwargs: contextlib.nullcontext()
