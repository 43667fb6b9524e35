"""A folder of pretrained weights, laid out as on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from episodes.preprocessing import Preprocessing

Find = Callable[[str], Path | None]
"""Gives a file's path by its name, or None if there is no such file."""

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PROCESSOR = "preprocessor_config.json"
WHOLE_PROCESSOR = "processor_config.json"

_INDEX = "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"
_BILINEAR, _BICUBIC = 2, 3  # as Pillow numbers them
# By whether the filter is bicubic, and whether the centre is cropped.
RESIZES = {
    (False, False): "antialias",
    (True, False): "bicubic",
    (False, True): "crop-bilinear",
    (True, True): "crop-bicubic",
}


@dataclass(frozen=True)
class Folder:
    """A user's folder, or the local copy of a `repository`, which is then named after its revision."""

    path: Path
    weights: tuple[Path, ...]
    repository: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_settings(self.path / CONFIG)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    def sha256(self) -> str:
        """Of the weights file, or of the shards one after another."""
        digest = hashlib.sha256()
        for path in self.weights:
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    digest.update(block)
        return digest.hexdigest()

    def model(self, name: str, optional: str | None = None, **settings: Any) -> Any:
        """The named class of the transformers library, with all of its weights from here.

        Args:
            optional: A submodule that becomes None if the folder has no weights for it.
            settings: What replaces values in the config.
        """
        import transformers

        with quiet_transformers():
            # Without `attn_implementation`, a config could name an attention kernel to fetch from the hub.
            net, loading = getattr(transformers, name).from_pretrained(
                self.path,
                output_loading_info=True,
                dtype=torch.float32,
                attn_implementation="sdpa",
                **settings,
            )
        missing = set(loading["missing_keys"])
        if (
            optional
            and (own := {key for key in net.state_dict() if key.startswith(f"{optional}.")}) <= missing
        ):
            setattr(net, optional, None)
            missing -= own
        if missing:
            raise RuntimeError(f"its weights lack {min(missing)}")
        return net

    def preprocessing(self, usual: Preprocessing) -> Preprocessing:
        """What the image processor's config says, with the family's `usual` values where it is silent."""
        whole, alone = (
            read_settings(f) if (f := file_in(self.path, name)) else {}
            for name in (WHOLE_PROCESSOR, PROCESSOR)
        )
        config = whole.get("image_processor") or alone  # in the order of transformers
        config = {key: value for key, value in config.items() if value is not None}
        crop = bool(config.get("do_center_crop", usual.resize.startswith("crop")))
        size = (crop and config.get("crop_size")) or config.get("size", usual.image_size)
        resample = config.get("resample", _BICUBIC if usual.resize.endswith("bicubic") else _BILINEAR)
        if resample not in (_BILINEAR, _BICUBIC):
            raise ValueError(f"its {PROCESSOR} asks for resample={resample}, and not bilinear or bicubic")
        mean, std = config.get("image_mean", usual.mean), config.get("image_std", usual.std)
        if not config.get("do_normalize", True):
            mean, std = 0, 1
        # Pixels are always divided by 255 here, so any other factor moves into the mean and the deviation.
        scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        mean, std = ((torch.tensor(v, dtype=torch.float64).expand(3) / scale).tolist() for v in (mean, std))
        side = min(filter(None, size.values())) if isinstance(size, dict) else size
        return Preprocessing(int(side), mean, std, RESIZES[resample == _BICUBIC, crop])

    @contextmanager
    def reading(self, part: str = "backbone") -> Iterator[None]:
        """Inside, any library's exception becomes a ValueError that names this folder."""
        try:
            yield
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise ValueError(f"can't read the {part} in {self.path}: {reason}") from error


def local_folder(path: Path) -> Folder:
    find = partial(file_in, path)
    weights = find_weights(find)
    if missing := [name for name, found in ((CONFIG, find(CONFIG)), (WEIGHTS, weights)) if not found]:
        raise FileNotFoundError(f"the backbone folder {path} lacks {' and '.join(missing)}")
    return Folder(path.resolve(), weights)


def file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def find_weights(find: Find) -> tuple[Path, ...]:
    """The files that transformers would load, if any."""
    if whole := find(WEIGHTS):
        return (whole,)
    if not (index := find(_INDEX)):
        return (pickled,) if (pickled := find(_PICKLED)) else ()
    places = read_settings(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ValueError(f"can't read the backbone in {index.parent}: its {_INDEX} lists no files beside it")
    shards = {name: find(name) for name in names}
    if missing := [name for name, path in shards.items() if not path]:
        raise FileNotFoundError(f"the backbone in {index.parent} lacks its shard {missing[0]}")
    return tuple(filter(None, shards.values()))


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"can't read the backbone in {path.parent}: its {path.name} is no JSON object")
    return settings


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bar, and no report that the other tower's weights went unused."""
    from transformers.utils import logging

    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
