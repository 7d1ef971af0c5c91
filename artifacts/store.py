"""Where bundles are found when none is named: the user's own first, then the shipped ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from inde.artifacts.bundle import MANIFEST, fit_command, read_manifest
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import ModelIdentity

SHIPPED = Path(__file__).parent


@dataclass(frozen=True)
class Store:
    home: Path

    def folder_for(self, model: ModelIdentity) -> Path:
        name = re.sub(r"[^\w.-]", "-", Path(model.name).name.lower())
        return self.home / "bundles" / f"{name}-{model.checkpoint[:12]}"

    def named(self, name: str) -> Path | None:
        """The bundle that was fitted on the model of this hub id or folder."""
        return next(
            (folder for folder, model in self._bundles(skip_damaged=True) if model.name == name), None
        )

    def matching(self, model: ModelIdentity) -> Path:
        """The bundle for this very model, whatever it is called.

        An unreadable manifest on the way is an error: it may be the one that the user means to serve.
        """
        near = ""
        for folder, fitted in self._bundles():
            if not (differences := fitted.differences(model)):
                return folder
            if fitted.name == model.name or fitted.checkpoint == model.checkpoint:
                near = f" The one in {folder} was fitted with another {' and '.join(differences)}."
        raise IndeError(
            f"There is no bundle for {model.name}, so it can't be defended.{near} "
            f"Make one: {fit_command(model.name)}. To serve it with no defense, pass `--gate none`."
        )

    def _bundles(self, skip_damaged: bool = False) -> Iterator[tuple[Path, ModelIdentity]]:
        for root in (self.home / "bundles", SHIPPED):
            manifests = root.glob(f"*/{MANIFEST}")
            for path in sorted(manifests, key=lambda path: path.stat().st_mtime, reverse=True):
                try:
                    yield path.parent, read_manifest(path.parent).model
                except IndeError as error:
                    if not skip_damaged:
                        raise IndeError(f"{error} Deleting that folder also clears the way.") from None
