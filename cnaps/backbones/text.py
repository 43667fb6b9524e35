"""The text towers of SigLIP and CLIP."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.backbones import hub
from cnaps.backbones.folder import CONFIG, Find, Folder, file_in, quiet_transformers

_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model")
_SPLIT_VOCABULARY = {"vocab.json", "merges.txt"}
# Fetched last, so that a cache that knows of it holds the other files too.
_SETTINGS = "tokenizer_config.json"
_TOKENIZER_FILES = (*_VOCABULARIES, *sorted(_SPLIT_VOCABULARY), "special_tokens_map.json", _SETTINGS)
_BATCH = 32


class TextTower:
    """Texts to unit vectors [n, width] on the CPU. It loads when first called, and embeds each text once.

    Args:
        model: The name of its class in the transformers library.
        output: The field of that model's output that holds the features.
        settings: What replaces values in its config.
    """

    def __init__(self, folder: Folder, model: str, output: str, **settings: Any) -> None:
        self._folder, self._model, self._output, self._settings = folder, model, output, settings
        self._options = dict(hub.options.get())  # the tokenizer is fetched later
        self._loaded: tuple[Any, Any] | None = None
        self._known: dict[str, Tensor] = {}

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None, "_options": self._options | {"token": None}}

    def __call__(self, texts: Sequence[str]) -> Tensor:
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        # The vectors are kept, so they must not depend on the modes of the pass that first asks for them.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for start in range(0, len(new), _BATCH):
                batch = new[start : start + _BATCH]
                self._known.update(zip(batch, self._embed(batch), strict=True))
        return torch.stack([self._known[text] for text in texts])

    def _embed(self, texts: list[str]) -> Tensor:
        tokenizer, net = self._loaded = self._loaded or hub.under(self._options, self._load)
        # SigLIP was trained on lower case, padded to the full length without a mask, and reads the last
        # position. CLIP's attention is causal, so padding doesn't affect it. Tokenizers refuse the
        # undecodable bytes that a file name may hold.
        tokens = tokenizer(
            [text.lower().encode(errors="replace").decode() for text in texts],
            padding="max_length",
            truncation=True,
            max_length=net.config.max_position_embeddings,
            return_tensors="pt",
        )
        return F.normalize(net(input_ids=tokens["input_ids"])[self._output])

    def _load(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer

        folder, source = self._folder, self._folder.repository
        try:
            places = hub.search(source, folder.path.name, _tokenizer_folder, _SETTINGS) if source else None
            place = next(places) if places else _tokenizer_folder(partial(file_in, folder.path))
        except OSError as error:
            raise OSError(f"class names need the tokenizer of {source or folder.path}: {error}") from None
        with folder.reading("text tower"), quiet_transformers(), torch.random.fork_rng(devices=[]):
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
            return tokenizer, folder.model(self._model, **self._settings)


def _tokenizer_folder(find: Find) -> Path:
    found = {name: path for name in (CONFIG, *_TOKENIZER_FILES) if (path := find(name))}
    if not (found.keys() & _VOCABULARIES or found.keys() >= _SPLIT_VOCABULARY):
        raise FileNotFoundError(f"it has none of {', '.join(_VOCABULARIES)}, nor vocab.json with merges.txt")
    return next(iter(found.values())).parent
