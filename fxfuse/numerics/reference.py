"""What a result is measured against: the same ops in float64, and on slightly changed inputs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxfuse._compat.storage import tree_map_only

NARROW = (torch.bfloat16, torch.float16, torch.float32)  # least precise first
_CASTS = {Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16, Tensor.float: torch.float32}
# Small enough for a linear response, and large enough to survive a cast to float32 among the ops.
NUDGE = 2.0**-16
NUDGES = range(1, 5)
MAGNITUDES = -1  # in place of a nudge: absolute values, in which no terms cancel


def in_float64(nudge: int) -> Callable[[Any], Any]:
    """Widens an operand, if it is a float tensor or dtype. Each of `NUDGES` also moves it in its own way."""
    generator = torch.Generator().manual_seed(nudge)

    def widen(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x
        x = x.detach().to(torch.float64, copy=True)
        if nudge in NUDGES:
            return x * (1 + NUDGE * torch.randn(x.shape, generator=generator, dtype=x.dtype).to(x.device))
        return x.abs() if nudge == MAGNITUDES else x

    return widen


class Substitution(TorchFunctionMode):
    """For a whole program, left unedited: hands each op a converted copy of each of these float tensors."""

    def __init__(self, state: Iterable[Tensor]) -> None:
        super().__init__()
        self._copies: Any = WeakIdKeyDictionary()
        memories: dict[Any, Tensor] = {}  # whole storages are converted, so that aliases stay aliases
        for x in state:
            plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
            if plain and x.is_floating_point() and x.itemsize > 1:
                storage = x.untyped_storage()
                if (storage, x.dtype) not in memories:
                    memories[storage, x.dtype] = self.convert(x.detach().new_empty(0).set_(storage))
                copy = memories[storage, x.dtype].as_strided(x.shape, x.stride(), x.storage_offset()).data
                copy.requires_grad_(x.requires_grad)
                if x.is_leaf and x.grad is not None and x.grad.layout == torch.strided:
                    copy.grad = self.convert(x.grad.detach()).to(copy.dtype)
                self._copies[x] = copy if x.is_leaf else copy.clone()

    def convert(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def of(self, tensor: Tensor) -> Tensor:
        return self._copies.get(tensor, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs or {}))
        return func(*args, **kwargs)


class Float64(Substitution):
    """Also overrides the program's own casts, and notes in `narrow` each dtype that it replaced."""

    def __init__(self, state: Iterable[Tensor]) -> None:
        self.narrow: set[torch.dtype] = set()
        super().__init__(state)

    def __enter__(self) -> Any:
        self._default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        torch.set_default_dtype(self._default)

    def convert(self, values: Tensor) -> Tensor:
        self.narrow.add(values.dtype)
        return values.to(torch.float64, copy=True)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = self.of(value)
            return self.convert(value) if value.dtype in NARROW else value
        self.narrow.add(value)
        return torch.float64 if value in NARROW else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.narrow |= {torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}
        if func in _CASTS:
            self.narrow.add(_CASTS[func])
            func = Tensor.double
        args, kwargs = tree_map_only((Tensor, torch.dtype), self._widen, (args, kwargs or {}))
        return func(*args, **kwargs)


class Jitter(Substitution):
    """Moves each input by about `size`, relatively. Whole numbers stay: they are masks and counts."""

    def __init__(self, state: Iterable[Tensor], size: float, seed: int) -> None:
        self._size, self._seed = size, seed
        super().__init__(state)

    def convert(self, values: Tensor) -> Tensor:
        generator = torch.Generator(values.device).manual_seed(self._seed)
        noise = torch.empty_like(values).uniform_(-self._size, self._size, generator=generator)
        return torch.where(values == values.round(), values, values + values * noise)
