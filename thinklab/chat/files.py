"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from thinklab.errors import InputError
from thinklab.shipped import DEMO_MODEL

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.json",
    "merges.txt",
]


class ModelFiles:
    """Fetches the small files at once and the weights on demand, so that a model can be refused before they come."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a model is 'demo', a folder or a hub id, not {source!r}")
        self.is_demo = source == "demo"
        self.revision: str | None = None
        self._hub_id: str | None = None
        path = DEMO_MODEL if self.is_demo else Path(source).expanduser()
        if path.is_dir():
            if revision is not None:
                raise InputError(f"revision={revision!r} is for hub ids, but {str(source)!r} is a folder")
            self.folder, self.name = path, "demo" if self.is_demo else path.resolve().name
        elif path.exists():
            raise InputError(f"{source} is a file: give the folder that holds config.json and the safetensors weights")
        elif isinstance(source, str) and _HUB_ID.fullmatch(source):
            self._hub_id = self.name = source
            self.folder = self._download(_SMALL_FILES, revision)
            self.revision = self.folder.name  # the commit
        elif re.search(r"://|:.*@|\?.*=", str(source)):  # not shown, as it may hold a password or a key
            raise InputError("a folder or a hub id is needed here. A server's URL begins with http, and is for connect")
        else:
            raise InputError(f"the model folder {source} does not exist")

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """The object in a JSON file; empty where an optional file is absent."""
        if not self.has(file):
            if required:
                raise InputError(f"{self.name} has no {file}, so it is not a Hugging Face checkpoint")
            return {}
        try:
            content = json.loads((self.folder / file).read_bytes())
        except ValueError as error:
            raise InputError(f"{file} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{file} of {self.name} must hold a JSON object")
        return content

    def weight_paths(self) -> list[Path]:
        index = {} if self.has("model.safetensors") else self.json("model.safetensors.index.json")
        names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        if self._hub_id and not all(map(self.has, names)):
            self._download(names, self.revision)
        for name in names:
            if not self.has(name):
                raise InputError(f"{self.name} lacks the weights file {name}")
        return [self.folder / name for name in names]

    def fetch(self, patterns: list[str]) -> None:
        """Downloads more files of the same commit, if the model is on the hub and has them."""
        if self._hub_id:
            self._download(patterns, self.revision)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        assert self._hub_id is not None
        try:
            return Path(snapshot_download(self._hub_id, revision=revision, allow_patterns=patterns))
        except errors.GatedRepoError:
            cause = "it is gated: accept its terms on huggingface.co, then log in with `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"it has no revision {revision!r}"
        except errors.RepositoryNotFoundError:
            cause = "the hub has no such model, or it is private"
        except Exception as error:  # the hub client raises the errors of whichever HTTP library it uses
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            cause = f"check the network and the name, or copy the model into a folder ({reason})"
        raise InputError(f"{self._hub_id!r} is not a folder here, and could not be downloaded from the hub: {cause}")
