"""Versioned, atomic files of arrays and settings."""

import io
import json
import math
import os
import secrets
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 4
# Each format is written as the last version that changed it; those not listed, as version 1.
LAST_CHANGED_IN = {"result": FORMAT_VERSION, "checkpoint": 2}


def write_bytes(path: str | os.PathLike, content: bytes) -> None:
    """Writes a file that, even after a kill, is either whole or as it was before."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder: give a file name")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """Returns `value` in the types of strict JSON, in which NaN and inf become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(kind: str, content: dict[str, Any]) -> str:
    """The JSON text of a record, headed by its format and version."""
    version = LAST_CHANGED_IN.get(kind, 1)
    record = {"format": f"ntkspec.{kind}", "version": version, **plain(content)}
    return json.dumps(record, indent=1, ensure_ascii=False) + "\n"


def _from_json(text: bytes, kind: str, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
        found, version = record.pop("format"), int(record["version"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None
    if found != f"ntkspec.{kind}":
        raise ValueError(f"{path} has the format {found!r}, where 'ntkspec.{kind}' is needed")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} "
            "that this release reads: upgrade ntkspec"
        )
    return record


def damaged(path: str | os.PathLike, cause: Exception) -> ValueError:
    """The error for a file that cannot be read."""
    return ValueError(f"{path} is damaged, or is no ntkspec file ({type(cause).__name__}: {cause})")


def write_json(path: str | os.PathLike, kind: str, content: dict[str, Any]) -> None:
    """Writes a record as JSON."""
    write_bytes(path, to_json(kind, content).encode())


def read_json(path: str | os.PathLike, kind: str) -> dict[str, Any]:
    """Reads what `write_json` wrote, and its "version"."""
    source = Path(path).expanduser()
    return _from_json(source.read_bytes(), kind, source)


def write_arrays(
    path: str | os.PathLike, kind: str, header: dict[str, Any], arrays: dict[str, Any]
) -> None:
    """Writes a JSON header and named arrays as one .npz archive, without pickle."""
    buffer = io.BytesIO()
    members: dict[str, Any] = {"header": np.frombuffer(to_json(kind, header).encode(), np.uint8)}
    np.savez(buffer, allow_pickle=False, **members, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: str | os.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads what `write_arrays` wrote. The archive's checksums reveal damage."""
    source = Path(path).expanduser()
    content = io.BytesIO(source.read_bytes())
    try:
        if not zipfile.is_zipfile(content):
            raise ValueError("not a whole .npz archive")
        content.seek(0)
        with np.load(content, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = arrays.pop("header").tobytes()
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError, RuntimeError) as e:
        raise damaged(source, e) from None
    return _from_json(header, kind, source), arrays
