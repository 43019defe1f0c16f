"""A GPU for machines that have none: torch's spare backend, with the CPU's memory and kernels but CUDA's rules.

Its tensors are ordinary ones, so autograd, tracing and copying treat them as they would on a real GPU.
It has no random generator of its own, and draws from the CPU's global one.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.backends import cuda, cudnn
from torch.utils import backend_registration

NAME, KEY = "simulated", "PrivateUse1"
CPU, CPU_KEYS = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
LISTS = (list, tuple)
aten = torch.ops.aten

FACTORS = {
    "convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
    **dict.fromkeys(["mm", "bmm"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm"], (1, 2)),
}
"""The arguments that tensor cores multiply."""
VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
"""Their CPU kernels touch no values, and so work on any device."""
MISSING_ON_MPS = {
    "_linalg_eigh",
    "grid_sampler_2d_backward",
    "_upsample_bilinear2d_aa_backward",
    "_upsample_bicubic2d_aa_backward",
}
"""Of the kernels that robench needs, by torch 2.11's native_functions.yaml."""


@dataclass
class Gpu:
    like_mps: bool = False
    noisy: bool = False
    """Products differ in their last digits from call to call, as when threads add up in any order."""
    batch_sizes: set = field(default_factory=set)
    """Of convolutions."""
    uploads: Counter = field(default_factory=Counter)
    """Copies from the host, by shape."""


gpu = Gpu()
_noise = torch.Generator()
_libraries = []  # torch drops the kernels of a library that is freed


def reset():
    vars(gpu).update(vars(Gpu()))
    _noise.manual_seed(0)
    return gpu


def install():
    """Returns the device. This cannot be undone."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    operators, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([operators, everything])
    for op in _operators():
        name = op.overloadpacket.__name__
        kernel = partial(op.redispatch, CPU_KEYS) if name in VIEWS else partial(_run, op, name)
        operators.impl(op, partial(_unseen, kernel), KEY)
    for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
        operators.impl(op, partial(_unseen, _recurrent, op), f"Autograd{KEY}")
    for op in (aten.conv2d.default, aten.linear.default, aten.matmul.default):
        operators.impl(op, partial(_autocast, op), f"Autocast{KEY}")
    # As with CUDA, a module's parameters keep their identity when it moves.
    for key in (KEY, f"Autograd{KEY}"):
        operators.impl(aten._has_compatible_shallow_copy_type.default, lambda *tensors: True, key)
    everything.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    # deepcopy and torch.save would ask for an allocator, which a backend in Python cannot have.
    clone, cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
    torch.UntypedStorage.clone = lambda one: _device_storage(clone(one.host)) if hasattr(one, "host") else clone(one)
    torch.UntypedStorage.cpu = lambda one: clone(one.host) if hasattr(one, "host") else cpu(one)
    return torch.device(NAME, 0)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


def _operators():
    """Those that compute something themselves. torch expresses all others by these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    yield from (aten.copy_.default, aten.convolution.default, aten.convolution_backward.default)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and not has_kernel(name, "CompositeImplicitAutograd"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def _unseen(kernel, *args, **kwargs):
    """No TorchFunctionMode sees inside a real kernel."""
    with torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


def _run(op, name, *args, **kwargs):
    _enforce_cuda_rules(op, name, args, kwargs)
    if gpu.like_mps:
        _enforce_mps_rules(name, args)
    if name == "convolution":
        gpu.batch_sizes.add(len(args[0]))
    if name == "copy_" and args[1].is_cpu:
        gpu.uploads[tuple(args[1].shape)] += 1
    on_host, options = _mapped(_to_host, args), {key: _mapped(_to_host, value) for key, value in kwargs.items()}
    if name in FACTORS and _allows_tf32(name):
        on_host = [_rounded_to_tf32(one) if place in FACTORS[name] else one for place, one in enumerate(on_host)]
    result = op(*on_host, **options)
    if gpu.noisy and name in FACTORS:
        _mapped(_change_last_digits, result)
    if not op._schema.is_mutable:
        return _mapped(_to_device, result)
    given = zip(_flat([*on_host, *options.values()]), _flat([*args, *kwargs.values()]), strict=True)
    originals = {id(alias): original for alias, original in given}
    return _mapped(lambda one: _written(originals[id(one)], one) if id(one) in originals else _to_device(one), result)


def _enforce_cuda_rules(op, name, args, kwargs):
    values = _flat([*args, *kwargs.values()])
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name == "copy_":
        return
    if name in ("index", "_index_put_impl_"):  # indices may stay on the CPU
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        values = args[2:]
    # A CPU tensor without dimensions counts as a number, unless it is written to.
    writes_to_cpu = name.endswith("_") and isinstance(args[0], Tensor) and args[0].is_cpu
    if writes_to_cpu or any(isinstance(one, Tensor) and one.is_cpu and one.ndim for one in values):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu!")


def _enforce_mps_rules(name, args):
    if name in MISSING_ON_MPS:
        raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for the MPS device.")
    if name.startswith("_adaptive_avg_pool2d"):
        sides = (args[0].shape[-2:], args[1].shape[-2:] if name.endswith("backward") else args[1])
        if any(max(pair) % min(pair) for pair in zip(*sides, strict=True)):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")


def _allows_tf32(name):
    if gpu.like_mps:
        return False
    if name.startswith("convolution"):
        return cudnn.enabled and cudnn.conv.fp32_precision == "tf32"
    return cuda.matmul.fp32_precision == "tf32"


def _rounded_to_tf32(values):
    """It keeps 10 of float32's 23 bits of mantissa."""
    if values.dtype != torch.float32:
        return values
    return ((values.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


def _change_last_digits(values):
    if values is not None and values.dtype == torch.float32:
        values.mul_(1 + 2e-7 * torch.randn(values.shape, generator=_noise))


def _recurrent(op, x, state, weights, has_biases, layers, dropout, training, *layout):
    """cuDNN keeps what a gradient needs only in training mode."""
    on_host = _mapped(Tensor.cpu, [x, state, weights])
    if any(one.is_cpu for one in _flat([x, state, weights])):
        raise RuntimeError("Input and hidden tensors are not at the same device")
    outputs = op(*on_host, has_biases, layers, dropout, training, *layout)

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    for output in outputs:
        if cudnn.enabled and not training and output.requires_grad:
            output.register_hook(refuse)
    return tuple(output.to(x.device) for output in outputs)


def _autocast(op, *args):
    lowered = [one.bfloat16() if isinstance(one, Tensor) and one.dtype == torch.float32 else one for one in args]
    with torch.autocast(NAME, enabled=False):
        return op(*lowered)


def _to_host(value):
    """A tensor's alias shares its memory."""
    if not isinstance(value, Tensor) or value.is_cpu:
        return CPU if isinstance(value, torch.device) else value
    if not value.numel():  # an `out` argument, which the kernel will resize
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    alias = torch.empty(0, dtype=value.dtype, device=CPU)
    return alias.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())


def _to_device(value):
    if not isinstance(value, Tensor):
        return value
    if gpu.like_mps and value.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return _pointed_at(value, torch._C._acc.create_empty_tensor((0,), value.dtype))


def _written(original, alias):
    return original if original.shape == alias.shape else _pointed_at(alias, original)


def _pointed_at(source, tensor):
    layout = _device_storage(source.untyped_storage()), source.storage_offset(), source.shape, source.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, *layout)


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _mapped(function, value):
    if isinstance(value, LISTS):
        return (list if isinstance(value, list) else tuple)([_mapped(function, item) for item in value])
    return function(value)


def _flat(values):
    return [item for value in values for item in (value if isinstance(value, LISTS) else [value])]
