"""Runs experiments, keeps their results, and goes on from them."""

import importlib.util
import shutil
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

import ntkspec
from ntkspec.boundary import storage
from ntkspec.paper import EXPERIMENTS, EXTRAS
from ntkspec.paper.context import Context
from ntkspec.plot import canvas

Record = dict[str, Any]
_PACKAGES = ("jax", "jaxlib", "neural-tangents", "optax", "numpy", "scipy")


def experiment(name: str) -> ModuleType:
    """An experiment's module."""
    return importlib.import_module(f"ntkspec.paper.experiments.{name}")


def lacking(name: str, folder: Path, overwrite: bool) -> str | None:
    """What to install, if an experiment is still to be run and its extra is missing."""
    package, extra = EXTRAS.get(name, (None, None))
    is_done = (folder / f"{name}.json").exists() and not overwrite
    if package is None or is_done or importlib.util.find_spec(package):
        return None
    return f"{name} needs {package}, which the extra ntkspec[{extra}] installs"


def environment() -> Record:
    """The packages' versions, and the devices."""
    versions = {"ntkspec": ntkspec.__version__, **{p: metadata.version(p) for p in _PACKAGES}}
    device = {
        "platform": jax.default_backend(),
        "kind": jax.devices()[0].device_kind,
        "count": jax.device_count(),
    }
    return {"versions": versions, "device": device}


def read(path: Path) -> Record:
    """A saved experiment."""
    record = storage.read_json(path, "experiment")
    missing = {"experiment", "settings", "seed", "differences", "device", "numbers"} - record.keys()
    if missing:
        raise storage.damaged(path, KeyError(*sorted(missing)))
    return record


def saved(folder: Path) -> list[Record]:
    """Every experiment in a folder."""
    return [read(path) for name in EXPERIMENTS if (path := folder / f"{name}.json").exists()]


def prepare(names: Sequence[str], preset: str, seed: int, folder: Path, overwrite: bool) -> None:
    """Refuses a folder that holds results of other settings, before any work is done."""
    folder.mkdir(parents=True, exist_ok=True)
    # The report shows all of the folder's experiments, and not only those that are asked for.
    for name in EXPERIMENTS:
        path = folder / f"{name}.json"
        if not path.exists() or (overwrite and name in names):
            continue
        record = read(path)
        if name in names:
            same = record["settings"] == storage.plain(experiment(name).PRESETS[preset])
        else:
            same = record.get("preset") == preset
        if not same or record["seed"] != seed:
            raise FileExistsError(
                f"{path} was saved under other settings (preset {record.get('preset')}, seed "
                f"{record['seed']}): choose another --out, or name {name} and pass --overwrite"
            )
    for name in names if overwrite else ():
        (folder / f"{name}.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "checkpoints" / name, ignore_errors=True)


def run(
    names: Sequence[str], preset: str, seed: int, folder: Path
) -> Iterator[tuple[Record, bool]]:
    """Yields each experiment's record, and whether it was there already. Call `prepare` first."""
    there = {name: (folder / f"{name}.json").exists() for name in names}
    for name in names:
        module, path = experiment(name), folder / f"{name}.json"
        if there[name]:
            record = read(path)
        else:
            settings, started = module.PRESETS[preset], time.perf_counter()
            context = Context(seed, folder / "checkpoints" / name, jax.devices())
            numbers = module.measure(settings, context)
            record = storage.plain(
                {
                    "experiment": name,
                    "preset": preset,
                    "seed": seed,
                    "settings": settings,
                    "differences": module.differences(settings),
                    **environment(),
                    "seconds": round(time.perf_counter() - started, 1),
                    "numbers": numbers,
                }
            )
        if jax.process_index() == 0:
            if not there[name]:
                storage.write_json(path, "experiment", record)
            figure = module.draw(record["numbers"])
            for suffix in (".png", ".pdf"):
                canvas.save(figure, path.with_suffix(suffix))
        yield record, there[name]
