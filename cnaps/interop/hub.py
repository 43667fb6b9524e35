"""Models and classifiers in the layout of the Hugging Face hub."""

import json
import os
import re
import shutil
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import huggingface_hub

from cnaps.backbones.folder import CONFIG, read_settings
from cnaps.backbones.hub import under
from cnaps.features.cache import digest
from cnaps.storage import container
from episodes.files import atomic_path, transaction

_VERSION = 1
_CARD = "README.md"
_BACKBONE = "backbone"
# What a backbone and its text tower read of their folder. Anything else there may be private.
_BACKBONE_FILES = [CONFIG, "*processor_config.json", "model*.safetensors", "model.safetensors.index.json"]
_BACKBONE_FILES += ["pytorch_model.bin"]
_BACKBONE_FILES += ["tokenizer*", "special_tokens_map.json", "spiece.model", "vocab.json", "merges.txt"]

_TEMPLATE = """\
---
library_name: cnaps
pipeline_tag: image-classification
tags: [few-shot]
---

# A few-shot image {kind}

Made with the cnaps library. Loading it runs no code.

```python
from cnaps import {name}

{kind} = {name}.from_pretrained("OWNER/NAME")
```

{facts}
"""


class HubMixin:
    """A subclass has `save` and `load`, says which `_kind` of file they use, and lists its `_facts`."""

    _kind: ClassVar[str]

    def _save_to_share(self, path: Path) -> None:
        self.save(path)  # type: ignore[attr-defined]

    def _facts(self) -> dict[str, Any]:
        """What the card says, beside the backbone."""
        raise NotImplementedError

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, push_to_hub: bool = False, **options: Any
    ) -> str | None:
        """Write a folder in the hub's layout: the safetensors file, `config.json` and a card.

        A backbone from a local folder is copied in, so that the result opens anywhere. A card that you wrote
        or edited is kept.

        Args:
            save_directory: A new folder, or one that this method wrote before.
            push_to_hub: Also push it.
            options: Those of `push_to_hub`. By default `repo_id` is the folder's name.

        Raises:
            ValueError: If the folder holds another model's files, such as a backbone's or a training run's.
        """
        folder = Path(save_directory).expanduser()
        before = _settings(folder / CONFIG)
        for name in (CONFIG, f"{self._kind}.safetensors", _BACKBONE):
            if (folder / name).exists() and before.get("format") != self._kind:
                raise ValueError(f"{folder} already holds something else's {name}: choose another folder")
        card = folder / _CARD
        is_edited = card.exists() and digest(card.read_text("utf-8", "replace")) != before.get("card_sha256")
        with TemporaryDirectory() as scratch:
            names = [name for name in self._write(Path(scratch)) if name != _CARD or not is_edited]
            with transaction([folder / name for name in names]):
                for name in names:
                    with atomic_path(folder / name) as file:
                        shutil.copyfile(Path(scratch, name), file)
        return (
            self.push_to_hub(options.pop("repo_id", None) or folder.name, **options) if push_to_hub else None
        )

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **options: Any) -> str:
        """Upload what `save_pretrained` writes, and return the commit's address.

        Args:
            repo_id: Such as "me/plankton". It is created if need be.
            private: Whether a new repository is private. A classifier's weights are made of its examples'
                features, so that is the default. A repository that exists stays as it is.
            options: `branch`, and those of huggingface_hub's `upload_folder`, such as `token`.

        Raises:
            OSError: If the hub refuses it.
        """
        hub = huggingface_hub.HfApi(token=options.pop("token", None))
        with TemporaryDirectory() as scratch:
            self._write(Path(scratch))
            repo_id = hub.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
            options.setdefault("revision", options.pop("branch", None))
            return hub.upload_folder(repo_id=repo_id, folder_path=scratch, **options)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: Any) -> Self:
        """Open a repository on the hub, or a folder that `save_pretrained` wrote. It runs no code.

        Args:
            pretrained_model_name_or_path: Such as "me/plankton", or the folder.
            options: Those of `load`, and the hub's: `revision`, `token`, `cache_dir`, `local_files_only`.

        Raises:
            OSError: If there is no such folder or repository.
            ValueError: If it holds something else, or is damaged.
        """
        source = os.path.expanduser(pretrained_model_name_or_path)  # noqa: PTH111
        is_name = isinstance(pretrained_model_name_or_path, str) and re.fullmatch(r"\w[^/]*/[^/]+", source)
        if not ((is_local := Path(source).is_dir()) or is_name):
            raise FileNotFoundError(f"{source} is no folder, and no name on the hub such as me/plankton")
        names = ("revision", "cache_dir", "force_download", "local_files_only", "token")
        download = {name: options.pop(name, None) for name in names}

        def find(name: str) -> Path:
            return (
                Path(source, name)
                if is_local
                else Path(huggingface_hub.hf_hub_download(source, name, **download))
            )

        settings = _settings(find(CONFIG))
        if settings.get("format") != cls._kind:
            held = f"a cnaps {settings['format']}" if "format" in settings else "nothing from save_pretrained"
            raise ValueError(f"{source} holds {held}, and a {cls._kind} was asked for")
        if settings.get("format_version") != _VERSION:
            raise ValueError(f"{source} is from a newer release: upgrade cnaps")
        lists = settings.get("companion_files", [])
        lists = [settings.get("backbone_files") or [], *(lists if isinstance(lists, list) else [lists])]
        if not all(isinstance(files, list) and all(map(_is_backbone_file, files)) for files in lists):
            raise ValueError(f"its {CONFIG} lists files that are no backbone's")
        if any(lists) and options.get("backbone") is None:
            found = (
                [find(f"{_place(number)}/{name}") for name in files] for number, files in enumerate(lists)
            )
            options["backbone"] = [files[0].parent if files else None for files in found]
        shared = {
            name: download[name]
            for name in ("token", "cache_dir", "local_files_only")
            if download[name] is not None
        }
        return under(shared, partial(cls.load, **options), find(f"{cls._kind}.safetensors"))  # type: ignore[attr-defined]

    def _write(self, folder: Path) -> list[str]:
        """Fill an empty folder, and give the names of its files."""
        file = folder / f"{self._kind}.safetensors"
        self._save_to_share(file)
        header, tensors = container.read(file, self._kind)
        backbones, copied = [header["backbone"], *header["backbone"].get("companions", ())], []
        for number, each in enumerate(backbones):
            is_local = Path(each["name"]).is_absolute()
            copied.append(_copy_backbone(Path(each["name"]), folder / _place(number)) if is_local else [])
            each["name"] = f"./{_place(number)}" if is_local else each["name"]
        if any(copied):
            container.write(file, self._kind, {k: v for k, v in header.items() if k != "crc32"}, tensors)
        names = [each["name"] for each in backbones if each["name"]]
        facts = "\n".join(
            f"- **{name}:** {', '.join(map(_code, value)) if isinstance(value, list) else value}"
            for name, value in (({"Backbone": names} if names else {}) | self._facts()).items()
        )
        name = {"model": "CNAPs", "classifier": "Classifier"}[self._kind]
        card = _TEMPLATE.format(kind=self._kind, name=name, facts=facts)
        (folder / _CARD).write_text(card, "utf-8")
        settings = {"format": self._kind, "format_version": _VERSION, "backbone_files": copied[0]}
        settings |= {"companion_files": copied[1:]} if any(copied[1:]) else {}
        (folder / CONFIG).write_text(
            json.dumps({"cnaps": settings | {"card_sha256": digest(card)}}, indent=2)
        )
        return [
            CONFIG,
            _CARD,
            file.name,
            *(f"{_place(n)}/{each}" for n, own in enumerate(copied) for each in own),
        ]


def _place(number: int) -> str:
    """The subfolder of the backbone, or from 1 on that of a companion."""
    return f"{_BACKBONE}_{number}" if number else _BACKBONE


def _settings(config: Path) -> dict[str, Any]:
    """Our part of a `config.json`. It is empty for anyone else's."""
    own = read_settings(config).get("cnaps") if config.is_file() else None
    return own if isinstance(own, dict) else {}


def _is_backbone_file(name: object) -> bool:
    is_plain = isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)
    return bool(is_plain) and any(fnmatch(str(name), pattern) for pattern in _BACKBONE_FILES)


def _copy_backbone(source: Path, target: Path) -> list[str]:
    names = sorted(file.name for file in source.iterdir() if file.is_file() and _is_backbone_file(file.name))
    if any(name.endswith(".safetensors") for name in names):  # then nothing reads the pickled weights
        names = [name for name in names if not name.endswith(".bin")]
    target.mkdir()
    for name in names:
        shutil.copyfile(source / name, target / name)
        # transformers notes where a model was loaded from.
        if name.endswith("config.json") and (settings := read_settings(source / name)):
            kept = {key: value for key, value in settings.items() if not key.endswith("name_or_path")}
            (target / name).write_text(json.dumps(kept, indent=2))
    return names


def _code(value: object) -> str:
    """A user's text as Markdown that shows just that text."""
    text = " ".join(str(value).encode(errors="replace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
