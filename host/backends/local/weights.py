"""A Hugging Face model's weights: downloaded, quantised once, and kept. Runs in the engine's process."""

import hashlib
import importlib.metadata
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import mistralrs
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import tqdm

from retinue.backends.local.engine import QUANTISING

_CONFIG = "config.json"
# A subfolder, or a file called "consolidated", holds a copy of the weights in another layout.
_NEEDED = re.compile(r"(?!consolidated)[^/]+\.(json|jinja|safetensors)")
_TEMPLATE = "chat_template.jinja"

Say = Callable[[str], None]


def load(model: str, quantization: str, read_as: str, say: Say) -> mistralrs.Runner:
    """Loads a model. `read_as` is the type of float that holds the weights while they are quantised."""
    kept = _kept_folder(model, quantization)
    with FileLock(kept.with_name(f"{kept.name}.lock")):
        if not kept.is_dir():
            source = Path(model) if Path(model).is_dir() else download(model, say)
            say(QUANTISING)
            _quantise(source, quantization, read_as, kept)
    say("loading")
    shards = sorted(path.name for path in kept.glob("*.uqff"))
    return _runner(mistralrs.Which.Plain(model_id=str(kept), from_uqff=shards))


def _kept_folder(model: str, quantization: str) -> Path:
    """Names a folder beside Hugging Face's cache, by the engine's version, as its format may change."""
    name = model
    if (folder := Path(model)).is_dir():
        stamps = sorted((file.name, file.stat().st_mtime_ns) for file in folder.iterdir())
        digest = hashlib.sha256(repr((folder.resolve(), stamps)).encode()).hexdigest()
        name = f"{folder.resolve().name}-{digest[:12]}"
    parent = huggingface_hub.cached_assets_path("retinue", namespace=name, subfolder="weights")
    return parent / f"{quantization.lower()}-{importlib.metadata.version('mistralrs')}"


def download(repository: str, say: Say) -> Path:
    """Gives the model's folder in the cache. Each file is fetched by name, which any mirror can serve."""
    done = 0.0

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            before, done = done, done + (n or 0)
            if done // 5e8 > before // 5e8:
                say(f"downloading, {done / 1e9:.1f} GB done")

    say("downloading")
    folder = Path(huggingface_hub.hf_hub_download(repository, _CONFIG)).parent
    names = [] if constants.HF_HUB_OFFLINE else huggingface_hub.list_repo_files(repository)
    for name in filter(_NEEDED.fullmatch, names):
        # The folder is named after its commit, so every file comes from the same one.
        huggingface_hub.hf_hub_download(repository, name, revision=folder.name, tqdm_class=Progress)
    return folder


def _quantise(source: Path, quantization: str, read_as: str, kept: Path) -> None:
    """Writes the quantised weights to `kept`, which appears whole or not at all."""
    if not any(source.glob("*.safetensors")):
        raise ValueError("it has no safetensors weights")
    partial = kept.with_name(f"{kept.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    dtype = getattr(mistralrs.ModelDType, read_as)
    which = mistralrs.Which.Plain(model_id=str(source), write_uqff=str(partial / "model.uqff"), dtype=dtype)
    _runner(which, in_situ_quant=quantization)
    if (source / _TEMPLATE).exists():
        shutil.copyfile(source / _TEMPLATE, partial / _TEMPLATE)
    partial.rename(kept)


def _runner(which: Any, **options: Any) -> mistralrs.Runner:
    return mistralrs.Runner(which, token_source="none", **options)
