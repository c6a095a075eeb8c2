"""A CUDA device for PyTorch's CPU build.

A GpuTensor says that it is on cuda:0, and keeps its values in a CPU tensor. So CUDA's autocast lists, the `is_cuda`
branches and the loss scaler all run. As on a real GPU, mixing devices raises an error. Each wait of the host for the
device is recorded with its source line. CUDA's own kernels, torch.compile and memory use are not simulated.

`install` changes the process for good, so it is called only in a subprocess.
"""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.nn.functional as F
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import common

WAITS = []  # the place of each host wait
ATTENTION_CALLS = []  # for each: its dtype, whether its keys were grouped, and whether cuDNN might have run it

READS_A_RESULT = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_dim", "bincount"}
INDEXES = {"index", "index_put", "index_put_", "_index_put_impl_"}
CROSSES_DEVICES = {"_to_copy", "copy_"}


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="cuda:0")
        tensor.host = values
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class Gpu(TorchDispatchMode):
    """Also catches the operators that make a GPU tensor from none, such as torch.zeros(3, device="cuda")."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def caller():
    """The innermost line of the kit, and the library that it went through, if that is transformers."""
    frame = sys._getframe()
    through = ""
    while frame:
        file = frame.f_code.co_filename
        name = file.rpartition("/")[2]
        if "/transformers/" in file:
            through = " through transformers"
        if name == "common.py" or name.startswith("train_"):
            return f"{name}:{frame.f_lineno} in {frame.f_code.co_name}{through}"
        frame = frame.f_back
    return "outside the kit"


def map_tensors(function, value):
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def host_waits(name, args, kwargs, from_gpu, to_gpu):
    if name == "_to_copy":
        return from_gpu != to_gpu and not kwargs.get("non_blocking")
    if name == "copy_":
        return args[0].is_cuda != args[1].is_cuda
    if name in INDEXES:  # a mask must be counted, and an index on the CPU must be copied
        return any(index is not None and (index.dtype == torch.bool or not index.is_cuda) for index in args[1])
    return name in READS_A_RESULT


def check_devices(op, name, args, kwargs, on_cpu):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator, at {caller()}")
    if name in CROSSES_DEVICES:
        return
    if name in INDEXES and args[0].is_cuda:  # its indices may be on the CPU
        on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
    if any(tensor.ndim or name in ("cat", "stack") for tensor in on_cpu):  # a CPU scalar may join most operators
        raise RuntimeError(f"Expected all tensors to be on the same device: {op}, at {caller()}")


def dispatch(op, args, kwargs):
    wrappers = {}
    on_cpu = []

    def unwrap(tensor):
        if isinstance(tensor, GpuTensor):
            wrappers[id(tensor.host)] = tensor
            return tensor.host
        on_cpu.append(tensor)
        return tensor

    host_args = map_tensors(unwrap, args)
    host_kwargs = {key: map_tensors(unwrap, value) for key, value in kwargs.items()}
    device = kwargs.get("device")
    to_gpu = device.type == "cuda" if device else bool(wrappers)
    if not (wrappers or to_gpu):
        return op(*args, **kwargs)

    name = op._schema.name.removeprefix("aten::")
    if name == "_has_compatible_shallow_copy_type":
        return False
    check_devices(op, name, args, kwargs, on_cpu if wrappers else [])
    if host_waits(name, args, kwargs, bool(wrappers), to_gpu):
        WAITS.append(caller())
    if device:
        host_kwargs["device"] = torch.device("cpu")
    kernel = torch._decomp.decomposition_table[op] if name.startswith("_fused_rms_norm") else op  # CUDA alone has it
    result = kernel(*host_args, **host_kwargs)

    def wrap(tensor):
        if op._schema.is_mutable and id(tensor) in wrappers:
            return wrappers[id(tensor)]
        return GpuTensor(tensor) if to_gpu and (name != "copy_" or args[0].is_cuda) else tensor

    result = map_tensors(wrap, result)
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, result)
    return result


CPU_ATTENTION = F.scaled_dot_product_attention


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """PyTorch would choose among kernels that are not there. This records the call, and takes the unfused one."""
    if not query.is_cuda:
        return CPU_ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if torch.is_autocast_enabled("cuda"):
        half = torch.get_autocast_dtype("cuda")
        inputs = query, key, value, attn_mask
        query, key, value, attn_mask = map_tensors(lambda x: x.to(half) if x.is_floating_point() else x, inputs)
    ATTENTION_CALLS.append((query.dtype, query.shape[1] != key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
    with torch.autocast("cuda", enabled=False):
        unfused = torch.ops.aten._scaled_dot_product_attention_math
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def do_nothing(*_, **__):
    return None


def install(library):
    ctypes.CDLL(str(library)).add_device()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor([1], device="cuda") is built on the CPU, and then moved
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a tensor cannot change its class in place
    torch.autograd.set_multithreading_enabled(False)  # the backward pass stays in this thread, and so in `Gpu`
    _foreach_utils._foreach_supported_types.append(GpuTensor)
    F.scaled_dot_product_attention = attention
    torch._VF.lstm = torch._decomp.decomposition_table[torch.ops.aten.lstm.input]  # CUDA's has kernels of its own
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.optim.Optimizer._cuda_graph_capture_health_check = do_nothing
    torch.optim.Optimizer._accelerator_graph_capture_health_check = do_nothing
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = do_nothing
    vars(torch.cuda).update(
        _lazy_init=do_nothing,
        set_device=do_nothing,
        is_available=lambda: True,
        is_bf16_supported=lambda **_: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        max_memory_allocated=lambda: 0,
        get_device_properties=lambda *_: SimpleNamespace(total_memory=16 << 30, major=8, minor=0),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )

    write = common.write
    put = common.Device.put

    def write_values(path, content):
        """A GpuTensor has no storage of its own to save."""
        has_tensors = path.suffix in (".pt", ".pth", ".safetensors")
        write(path, tree_map_only(GpuTensor, lambda tensor: tensor.host, content) if has_tensors else content)

    def put_from_any_thread(device, array):
        with Gpu():  # a mode belongs to one thread, and batches are made in another
            return put(device, array)

    common.write = write_values
    common.Device.put = put_from_any_thread


def build(folder):
    """The command that compiles the C++ part, and the library that it makes."""
    torch_folder = Path(torch.__file__).parent
    library = folder / "one_device.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("one_device.cpp"), "-o", library]
    return [*command, f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"], library
