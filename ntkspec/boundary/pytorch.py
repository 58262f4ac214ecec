"""PyTorch's tensors as arguments, which are known without importing it."""

from typing import Any


def _is_tensor(value: object) -> bool:
    return hasattr(value, "is_floating_point") and callable(getattr(value, "detach", None))


def detached(values: Any) -> Any:
    """PyTorch's tensors as NumPy reads them: off their graph and device, and not in bfloat16."""
    if isinstance(values, list | tuple) and any(map(_is_tensor, values)):
        return list(map(detached, values))
    if not _is_tensor(values):
        return values
    tensor = values.detach().cpu()
    return tensor.double() if tensor.is_floating_point() else tensor.resolve_conj()
