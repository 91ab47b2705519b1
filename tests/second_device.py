"""A stand-in for a GPU: tensors that report the `meta` device, and whose values live on the CPU.

Every operator runs for real, and obeys CUDA's rules: it may not mix devices, or take the other
device's generator. Each operator that would make the host wait for a GPU is recorded.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
PLACES = {}
COPIES = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WAITS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "bincount"}
WAITS |= {"_unique2", "unique_dim", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}


class WrongDevice(BaseException):
    """Not an Exception, so that no handler in the library can take it for something else."""


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        PLACES[self._cdata] = self, torch.device(device)  # operators get another Python object

    device = property(lambda self: PLACES[self._cdata][1])


def over(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


class Operators(TorchDispatchMode):
    def __init__(self, float64):
        super().__init__()
        self.reads, self.float64 = [], float64

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        remote = any(t.is_meta for t in tensors)
        lands = kwargs["device"] == DEVICE if kwargs.get("device") else remote
        if (drawn := kwargs.get("generator")) and (DEVICE in PLACES.get(drawn._cdata, ())) != lands:
            raise WrongDevice(f"{name} got the other device's generator")
        if not (remote or lands) or name == "_efficientzerotensor":  # which has no storage
            return operator(*args, **kwargs)

        indices = [i for i in args[1] if i is not None] if name in INDEXING else []
        allowed = indices if indices and args[0].is_meta else []
        strays = [t for t in tensors if t.is_cpu and t.ndim and not any(t is i for i in allowed)]
        written = operator._schema.is_mutable and isinstance(args[0], torch.Tensor)
        if name not in COPIES and remote and (strays or (written and args[0].is_cpu)):
            raise WrongDevice(f"{name} got tensors on two devices")
        to_host = name in COPIES and (args[0].is_cpu if name == "copy_" else not lands)
        if to_host or name in WAITS or any(i.dtype == torch.bool and i.is_meta for i in indices):
            self.reads.append(name)

        shells, originals = {}, {}

        def real(tensor):
            if not tensor.is_meta:
                originals[id(tensor)] = tensor
                return tensor
            shell = tensor.untyped_storage()
            if not hasattr(shell, "values"):
                shell.values = torch.UntypedStorage(shell.nbytes())
            shells[shell.values._cdata] = shell
            originals[id(found := over(shell.values, tensor))] = tensor
            return found

        def shown(tensor):
            if not self.float64 and lands and tensor.dtype == torch.float64:
                raise WrongDevice(f"{name} made a float64 tensor")
            if (original := originals.get(id(tensor))) is not None:
                if original.is_meta and (original.shape, original.stride()) != (
                    tensor.shape,
                    tensor.stride(),
                ):
                    original.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())
                return original
            if not lands:
                return tensor
            values = tensor.untyped_storage()
            if values._cdata not in shells:
                shells[values._cdata] = torch.UntypedStorage(values.nbytes(), device=DEVICE)
                shells[values._cdata].values = values
            return over(shells[values._cdata], tensor)

        args, kwargs = tree_map_only(torch.Tensor, real, (args, kwargs))
        if kwargs.get("device"):
            kwargs["device"] = CPU
        return tree_map_only(torch.Tensor, shown, operator(*args, **kwargs))


class Constructors(TorchFunctionMode):
    """These skip the dispatcher on `meta`, and would drop the values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (DEVICE, "meta"):
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function in (torch.Tensor.tolist, torch.Tensor.__format__):
            return function(args[0].cpu(), *args[1:])
        return function(*args, **kwargs)


@contextmanager
def second_device(float64=True):
    """A block in which `auto` picks the second device. Yields the list of reads by the host."""
    save, autocast = torch.save, torch.autocast

    def to_cpu(item):
        return item.cpu() if isinstance(item, torch.Tensor) else item

    def pick(name="auto"):
        return CPU if name == "cpu" else DEVICE

    replaced = {
        "torch.Generator": Generator,
        "torch.save": lambda item, file: save(tree_map(to_cpu, item), file),
        "torch.autocast": lambda kind, *a, **k: (
            nullcontext() if kind == "meta" else autocast(kind, *a, **k)
        ),
        "robustnb.runtime.device.NO_FLOAT64": () if float64 else ("meta",),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("robustnb.") and "pick_device" in vars(module):
            replaced[f"{name}.pick_device"] = pick
    with ExitStack() as stack, Constructors(), Operators(float64) as operators:
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, value))
        yield operators.reads
