"""Plain numbers and flags: checks of such arguments, and rounding. Under torch.compile an int may be symbolic."""

import numbers

import torch

from sparsetile.runtime.tensors import is_integer

_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_int(name: str, value: int) -> int:
    """Accepts NumPy's integers too, and a CPU tensor of one, such as `lengths.max()`."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise TypeError(f"{name} must be an int, got a tensor on {value.device}; read it once with int({name})")
        if value.numel() == 1 and is_integer(value):
            return int(value)
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def check_count(name: str, value: int, most: int | None = None) -> int:
    value = check_int(name, value)
    if value < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} may be at most {most}, got {value}")
    return value


def check_finite(name: str, value: float) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(f"{name} must be finite in float32, got a number beyond float64") from None
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return value


def check_flag(name: str, value: bool) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def power_of_two(count: int) -> int:
    """The least that is no smaller than `count`."""
    return 1 << max(count - 1, 0).bit_length()
