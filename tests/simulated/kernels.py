"""Each operator on the card. A tensor is a plain one of type `sim`, over memory of the CPU's."""

import weakref
from functools import cache, partial

import torch
from torch import Tensor

from simulated.card import BYTES_PER_S, FLOPS_PER_S, card

aten = torch.ops.aten
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
PLACE = torch.device("sim", 0)
TF32_GAIN, TUNED_GAIN = 4, 1.5
_ONLY_METADATA = [
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
]
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}


def _storage(host):
    nbytes = host.nbytes()
    card.memory.allocate(nbytes)
    card.record_memory(nbytes)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), PLACE, nbytes)
    storage.host = host
    weakref.finalize(storage, card.memory.free, nbytes).atexit = False
    return storage


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, storage, *layout)


def on_card(tensor):
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(made, _storage(tensor.untyped_storage()), tensor)


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    storage, seen = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device="cpu")
    seen.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(seen, tensor.is_conj())
    return seen


def _flops(name, args, results):
    """As the time of so many in full float32."""
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        left = args[name in ("addmm", "baddbmm")]
        is_short = torch.backends.cuda.matmul.fp32_precision == "tf32" or left.itemsize == 2
        return 2 * results[0].numel() * left.shape[-1] / (TF32_GAIN if is_short else 1)
    if name in ("convolution", "convolution_backward"):
        made, weight = (results[0], args[1]) if name == "convolution" else (args[0], args[2])
        is_short = torch.backends.cudnn.conv.fp32_precision == "tf32" or weight.itemsize == 2
        gain = (TF32_GAIN if is_short else 1) * (
            TUNED_GAIN if torch.backends.cudnn.benchmark else 1
        )
        count = 1 if name == "convolution" else sum(args[-1][:2])
        return 2 * count * made.numel() * weight[0].numel() / gain
    return 0


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def run(op, *args, **kwargs):
    name, given, began = op.overloadpacket.__name__, {}, card.clock.read()

    def lowered(value):
        if isinstance(value, Tensor) and value.device == PLACE:
            seen = on_host(value)
            given[id(seen)] = value, seen
            return seen
        if isinstance(value, Tensor) and value.dim() and "index" not in name:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def raised(value):
        if not isinstance(value, Tensor):
            return value
        return given[id(value)][0] if id(value) in given else on_card(value)

    args, kwargs = _mapped(lowered, args), {k: _mapped(lowered, v) for k, v in kwargs.items()}
    result = op(*args, **kwargs)
    for tensor, seen in given.values():
        if seen.shape != tensor.shape:  # an `out` that was resized
            _point(tensor, _storage(seen.untyped_storage()), seen)
    results = _tensors(result)
    nbytes = sum(t.nbytes for t in {id(t): t for t in _tensors((args, results))}.values())
    card.queue(
        f"{name}_kernel", max(_flops(name, args, results) / FLOPS_PER_S, nbytes / BYTES_PER_S)
    )
    is_masked = name == "index" and any(t.dtype == torch.bool for t in _tensors(args[1]))
    if name in _SIZED_BY_VALUES or is_masked or isinstance(result, int | float | complex):
        card.copy("DtoH", 8, is_pinned=True, non_blocking=False)
    result = _mapped(raised, result)
    card.record("cpu_op", f"aten::{name}", began, card.clock.read())
    return result


def _read(tensor):
    began = card.clock.read()
    card.copy("DtoH", tensor.itemsize, is_pinned=True, non_blocking=False)
    card.record("cpu_op", "aten::_local_scalar_dense", began, card.clock.read())
    return on_host(tensor).item()


def is_pinned(tensor, device=None):
    return tensor.is_cpu and hasattr(tensor.untyped_storage(), "is_page_locked")


def pin_memory(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().is_page_locked = True
    return pinned


def _copy_from(source, target, non_blocking=False):
    if source.device == target.device:
        return run(aten.copy_.default, target, source)
    began = card.clock.read()
    if source.is_cpu:
        on_host(target).copy_(source)
        card.copy("HtoD", target.nbytes, is_pinned(source), non_blocking)
    else:  # torch pins the target of a copy that is not to block
        target.copy_(on_host(source))
        card.copy("DtoH", target.nbytes, non_blocking or is_pinned(target), non_blocking)
    card.record("cpu_op", "aten::copy_", began, card.clock.read())
    return target


def _empty(op):
    return lambda *args, **kwargs: on_card(op(*args, **kwargs | {"device": "cpu"}))


def _resize(tensor, size, memory_format=None):
    seen = on_host(tensor).clone() if tensor.numel() else torch.empty(0, dtype=tensor.dtype)
    if tuple(size) != tensor.shape:
        seen.resize_(size, memory_format=memory_format)
        _point(tensor, _storage(seen.untyped_storage()), seen)
    return tensor


def _set(tensor, source):
    return _point(tensor, source.untyped_storage(), source)


def _set_storage(tensor, storage):
    whole = torch.empty(storage.nbytes() // tensor.itemsize, device="meta")
    return _point(tensor, storage, whole)


def clone_storage(storage, plain=torch.UntypedStorage.clone):
    """For `deepcopy`, as the device has no allocator that torch could call."""
    return _storage(storage.host.clone()) if storage.device == PLACE else plain(storage)


def _cast(op, dtype, *args, **kwargs):
    """What autocast does for an operator. Without a `dtype`, it runs in the short type."""
    dtype = dtype or torch.get_autocast_dtype("sim")
    is_float = lambda value: isinstance(value, Tensor) and value.is_floating_point()  # noqa: E731
    with torch.autocast("sim", enabled=False):
        return op(*(value.to(dtype) if is_float(value) else value for value in args), **kwargs)


@cache
def register():
    """Returns the libraries, which must be kept."""
    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {
        aten.empty.memory_format: _empty(aten.empty.memory_format),
        aten.empty_strided.default: _empty(aten.empty_strided.default),
        aten._efficientzerotensor.default: _empty(aten.zeros.default),
        aten._copy_from.default: _copy_from,
        aten._local_scalar_dense.default: _read,
        aten.resize_.default: _resize,
        aten.set_.source_Tensor: _set,
        aten.set_.source_Storage: _set_storage,
    }
    views = [getattr(aten, name).default for name in _ONLY_METADATA]
    for op in [*views, aten.set_.source_Storage_storage_offset]:
        kernels[op] = lambda *args, op=op, **kwargs: op.redispatch(CPU, *args, **kwargs)
    for op in (aten.convolution.default, aten.convolution_backward.default, aten.index.Tensor):
        kernels[op] = lambda *args, op=op: run(op, *args)
    for op, kernel in kernels.items():
        own.impl(op, kernel, "PrivateUse1")
    for op in (aten.linear.default, aten.conv2d.default):
        own.impl(op, partial(_cast, op, None), "AutocastPrivateUse1")
    for op in (aten.mse_loss.default, aten.cross_entropy_loss.default):
        own.impl(op, partial(_cast, op, torch.float32), "AutocastPrivateUse1")
    return everything, own
