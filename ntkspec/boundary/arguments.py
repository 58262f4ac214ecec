"""Conversion of users' arguments to one clean form, or an error that names the cause."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ntkspec.boundary import memory
from ntkspec.boundary.pytorch import detached

MAX_DEGREE = 10**6
MAX_NUMERICAL_DEGREE = 20_000  # for whatever goes through the degrees one by one
MAX_SEED = 2**31 - 1


class NotFiniteError(ValueError):
    """An array of the user's holds NaN or inf.

    Attributes:
        name: The argument's.
        is_spoilt: Which of its entries do.
        term: The name of the term that it belongs to, if any.
    """

    name: str
    is_spoilt: np.ndarray
    term: str | int | None = None


def refuse(why: str, **given: object) -> None:
    """Refuses the first of some arguments that is not None, since it `why`."""
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} {why}")


def _scalar(name: str, value: Any, wanted: str) -> float:
    if np.ndim(value) == 0 and not isinstance(value, str | bytes | bool | complex):
        try:
            return float(value)
        except OverflowError:
            return math.inf
        except TypeError:
            pass
    raise TypeError(f"{name}={value!r} must be {wanted}")


def integer(name: str, value: object, low: int = 0, high: int = 2**62) -> int:
    """Returns a whole number in [low, high], given in any numeric type."""
    as_float = _scalar(name, value, "a whole number")
    if not as_float.is_integer():
        raise ValueError(f"{name}={value} must be a whole number")
    if as_float < low:
        raise ValueError(f"{name}={value} must be at least {low}")
    if as_float > high:
        raise ValueError(f"{name}={value} is above the limit of {high:,}")
    return int(value)  # type: ignore[call-overload]


def number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> float:
    """Returns a finite positive float, or a non-negative one if `zero` is set."""
    result = _scalar(name, value, "a number")
    if not (0 < result < below or (zero and result == 0)):
        rule = "at least 0" if zero else "positive"
        limit = "finite" if below == math.inf else f"less than {below:g}"
        raise ValueError(f"{name}={value} must be {rule} and {limit}")
    return result


def flag(name: str, value: object) -> bool:
    """Returns a bool, and refuses strings, since "False" is true."""
    if isinstance(value, str) or value not in (0, 1):
        raise TypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def choice(name: str, value: object, options: Iterable[str], hint: str = "") -> str:
    """Returns the option that `value` spells, whatever its case and separators.

    `hint` ends the error's message.
    """

    def bare(word: object) -> str:
        return "".join(c for c in str(word).lower() if c not in "-_ ")

    known = {bare(option): option for option in options}
    if bare(value) not in known:
        choices = ", ".join(known.values())
        raise ValueError(f"{name}={value!r} is unknown: choose from {choices}{hint}")
    return known[bare(value)]


def integers(name: str, values: Any, low: int = 0, high: int = 2**62) -> np.ndarray:
    """Returns a non-empty int64 vector from a number, a range or any sequence."""
    require_unmasked(name, values)
    if isinstance(values, range) and values:
        integer(name, max(values[0], values[-1]), low, high)
        memory.require(40 * len(values), name, "give fewer")
    elif not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        values = [values]
    result = np.array([integer(name, v, low, high) for v in values], dtype=np.int64)
    if not result.size:
        raise ValueError(f"{name} is empty: give at least one")
    return result


def seeds(name: str, values: object) -> np.ndarray:
    """Returns whole numbers to seed with, and refuses a JAX key, which passes for two of them."""
    if isinstance(values, jax.Array):
        is_raw_key = values.dtype == np.uint32 and values.shape[-1:] == (2,)
        if is_raw_key or jax.dtypes.issubdtype(values.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"{name} takes whole numbers, not a JAX key: for jax.random.key(7), pass {name}=7"
            )
    return integers(name, values, 0, MAX_SEED)


def seed(value: object) -> int:
    """Returns one whole number to seed a network with."""
    first, *others = seeds("seed", value)
    if others:
        raise TypeError(f"seed={value!r} must be a whole number")
    return int(first)


def require_unmasked(name: str, values: object) -> None:
    """Refuses masked entries, since converting an array drops its mask and keeps their values."""
    parts = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(
            f"{name} has masked entries: leave those rows out, or choose their values with "
            ".filled(...)"
        )


def real_array(name: str, values: object) -> np.ndarray:
    """Returns a finite float64 array, or names the first row that is not finite."""
    require_unmasked(name, values)
    try:
        array = np.asarray(detached(values))
        if np.iscomplexobj(array):
            raise TypeError("it is complex")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        is_spoilt = ~np.isfinite(np.atleast_1d(array))
        row = np.argwhere(is_spoilt)[0, 0]
        refusal = NotFiniteError(f"{name} holds NaN or inf in row {row}: drop or repair that row")
        refusal.name, refusal.is_spoilt = name, is_spoilt
        raise refusal
    return array


def any_array(name: str, values: Any) -> np.ndarray:
    """As `real_array`, but complex values stay so."""
    require_unmasked(name, values)
    try:
        array = np.asarray(detached(values))
    except (TypeError, ValueError):
        return real_array(name, values)  # It names the cause.
    if np.iscomplexobj(array):
        return real_array(name, array.real) + 1j * real_array(name, array.imag)
    return real_array(name, array)


def squarable_range(dtype: Any) -> tuple[float, float]:
    """The sizes whose squares, which make a loss or a power, keep all their digits in a dtype."""
    limits = np.finfo(dtype)
    return np.sqrt(limits.tiny / limits.eps), np.sqrt(limits.max * limits.eps)


def require_squarable(name: str, values: np.ndarray, dtype: Any = float) -> None:
    """Refuses values whose largest is outside the `squarable_range`, unless it is 0."""
    size, (low, high) = np.abs(values).max(initial=0), squarable_range(dtype)
    if size and not low <= size <= high:
        raise ValueError(
            f"{name} has the size {size:.0e}, and {np.dtype(dtype)} can square only {low:.0e} to "
            f"{high:.0e}: scale it"
        )


def vector(name: str, values: object, size: int, per: str = "point") -> np.ndarray:
    """Returns `size` finite floats from an array of shape (size,) or (size, 1)."""
    array = real_array(name, values)
    if array.shape not in ((size,), (size, 1)):
        raise ValueError(f"{name} has shape {array.shape}: it needs ({size},), a value per {per}")
    return array.reshape(size)


def sample_weights(weights: object, size: int) -> np.ndarray:
    """Returns weights that sum to 1; equal ones for None."""
    if weights is None:
        return np.full(size, 1 / size)
    array = vector("weights", weights, size)
    if array.min() < 0 or array.max() == 0:
        raise ValueError("weights must be non-negative, and not all zero")
    array = array / array.max()  # Their sum might overflow.
    return array / array.sum()


def without_missing(name: str, values: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `any_array`, for values with the points first. One of weight 0 may be NaN or masked.

    Returns:
        The array, with a weighted point's values where some were missing; and where those were.
    """
    try:
        masked = np.ma.asarray(detached(values))
        rows = np.ma.masked_invalid(masked.reshape(len(weights), -1))
    except (TypeError, ValueError):  # They are no numbers, or not as many for each point.
        array = any_array(name, values)
        return array, np.zeros(array.shape, bool)
    is_missing = np.ma.getmaskarray(rows) & (weights == 0)[:, None]
    if is_missing.any():  # Zeros might be no labels or probabilities.
        usual = rows.filled(0)[weights.argmax()]
        values = np.ma.where(is_missing, usual, masked.reshape(rows.shape)).reshape(masked.shape)
    return any_array(name, values), is_missing.reshape(masked.shape)


def weights_sum(weights: object, scaled: np.ndarray) -> float:
    """How many times larger the loss under the user's `weights` is than under the `scaled` ones."""
    return 1.0 if weights is None else float(real_array("weights", weights).sum() / scaled.sum())
