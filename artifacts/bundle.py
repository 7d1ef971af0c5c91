"""Reading and writing a bundle folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from inde.artifacts.atomic import write_atomically
from inde.artifacts.errors import IndeError, first_fault
from inde.artifacts.manifest import FORMAT_VERSION, Defense, Manifest, ModelIdentity, TensorFile

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Bundle:
    model: ModelIdentity
    defenses: Mapping[str, Defense]
    tensors: Mapping[str, Mapping[str, Tensor]]  # by defense, then by name
    credits: tuple[str, ...] = ()


class _Versioned(BaseModel):
    format_version: int


def fit_command(model: str = "MODEL") -> str:
    return f"`inde fit {model} --corpus PATH`"


def _damaged(folder: Path, cause: str, model: str = "MODEL") -> IndeError:
    return IndeError(
        f"The bundle in {folder} is damaged ({cause}). Restore it, or make it again: {fit_command(model)}."
    )


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise IndeError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one: {fit_command()}.")
    text = (folder / MANIFEST).read_text(encoding="utf-8-sig", errors="replace")
    try:
        version = _Versioned.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise IndeError(
                f"The bundle in {folder} has format {version}, newer than this release's {FORMAT_VERSION}. "
                f"Upgrade inde, or make a bundle with this release: {fit_command()}."
            )
        manifest = Manifest.model_validate_json(text)
    except ValidationError as error:
        raise _damaged(folder, f"{MANIFEST}: {first_fault(error)}") from None
    if manifest.files.keys() != manifest.defenses.keys():
        raise _damaged(folder, f"{MANIFEST}: each defense needs one file", manifest.model.name)
    return manifest


def read_bundle(folder: Path) -> Bundle:
    manifest = read_manifest(folder)
    tensors = {}
    for defense, file in manifest.files.items():
        try:
            data = (folder / file.name).read_bytes()
            if hashlib.sha256(data).hexdigest() != file.sha256:
                raise _damaged(folder, f"{file.name} fails its checksum", manifest.model.name)
            tensors[defense] = safetensors.torch.load(data)
        except (OSError, SafetensorError) as error:
            raise _damaged(folder, f"{file.name}: {error}", manifest.model.name) from None
    return Bundle(manifest.model, manifest.defenses, tensors, manifest.credits)


def write_bundle(bundle: Bundle, folder: Path) -> None:
    """Tensor files are named by content, so replacing the manifest switches from old to new in one step."""
    files = {}
    for defense, tensors in bundle.tensors.items():
        data = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        digest = hashlib.sha256(data).hexdigest()
        files[defense] = TensorFile(name=f"{defense}-{digest[:12]}.safetensors", sha256=digest)
        write_atomically(folder / files[defense].name, data)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=bundle.model,
        defenses=dict(bundle.defenses),
        files=files,
        credits=bundle.credits,
    )
    write_atomically(folder / MANIFEST, f"{manifest.model_dump_json(indent=2)}\n".encode())
    for defense, file in files.items():
        for earlier in folder.glob(f"{defense}-{'[0-9a-f]' * 12}.safetensors"):
            if earlier.name != file.name:
                earlier.unlink()
