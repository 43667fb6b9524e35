"""A repository's files from the Hugging Face hub, through the hub's own client and its cache.

Files are fetched one by one. `snapshot_download` needs the hub's listing API, which a plain mirror lacks, and
offline it can't tell a file that doesn't exist from one that was never downloaded.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from cnaps.backbones.folder import (
    CONFIG,
    PROCESSOR,
    WEIGHTS,
    WHOLE_PROCESSOR,
    Find,
    Folder,
    find_weights,
    read_settings,
)
from cnaps.config.settings import DEFAULT_BACKBONE

Found = TypeVar("Found")

options: ContextVar[Mapping[str, Any]] = ContextVar("options", default=MappingProxyType({}))
"""The `token`, `cache_dir` and `local_files_only` that `from_pretrained` was given."""

_COMMIT = re.compile("[0-9a-f]{40}")


def under(given: Mapping[str, Any], function: Callable[..., Found], *arguments: Any) -> Found:
    """Call the function with these `options`."""
    token = options.set(given)
    try:
        return function(*arguments)
    finally:
        options.reset(token)


def copies(name: str, revision: str | None, needs_processor: bool) -> Iterator[Folder]:
    """Copies of a backbone's repository, as `search` finds them.

    Args:
        needs_processor: Pass over a cached copy whose preprocessing was never asked for. A saved file brings
            its own preprocessing, and so opens offline without.
    """
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"the backbone folder {name} doesn't exist: give the backbone's place")
    repository = name if "/" in name else f"timm/{name}"

    def folder(find: Find) -> Folder:
        if not (config := find(CONFIG)):
            raise FileNotFoundError(f"there is no such repository, or it has no {CONFIG}")
        is_timm = "model_type" not in read_settings(config)  # whose config holds the preprocessing
        processor = None if is_timm else (find(PROCESSOR), find(WHOLE_PROCESSOR))[0]
        if not (weights := find_weights(find)):
            raise FileNotFoundError(f"it has no {WEIGHTS}")
        if len({file.parent for file in (config, processor or config, *weights)}) > 1:
            raise OSError("the repository changed during the download, so try again")
        return Folder(config.parent, weights, repository)

    try:
        yield from search(repository, revision, folder, PROCESSOR if needs_processor else None)
    except OSError as error:
        bare = f"A name without an owner is one of timm's, such as {DEFAULT_BACKBONE.removeprefix('timm/')}. "
        raise OSError(
            f"can't get the pretrained weights of the backbone {name!r}: {error}. {bare * ('/' not in name)}"
            f"A folder that holds its {CONFIG} and {WEIGHTS} can be given in its place"
        ) from None


def search(
    repository: str, revision: str | None, read: Callable[[Find], Found], vital: str | None = None
) -> Iterator[Found]:
    """What `read` makes of each copy: at `revision`, then at the main branch, which a mirror always has.

    Cached copies come first, and nothing is downloaded until the next copy is asked for. `read` raises
    OSError for a copy that won't do.

    Args:
        vital: A file that a cached copy must hold, or know not to exist.

    Raises:
        OSError: If no copy can be downloaded.
    """
    # The revision comes from a file, and becomes part of a path and a URL.
    revisions = [revision, "main"] if revision and _COMMIT.fullmatch(revision) else ["main"]
    for each in revisions:
        with suppress(OSError, ValueError):
            yield read(partial(_cached, repository, each, vital))
    failures = []
    for each in revisions:
        try:
            yield read(partial(_downloaded, repository, each))
        except OSError as error:
            failures.append(error)
    if len(failures) == len(revisions):
        raise failures[-1]


def _cached(repository: str, revision: str, vital: str | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, options.get().get("cache_dir"), revision)
    if found is None and name == vital:
        raise FileNotFoundError(f"{name} is not in the cache")
    return Path(found) if isinstance(found, str) else None


def _downloaded(repository: str, revision: str, name: str) -> Path | None:
    """The file, or None if the hub says that there is none. Any other failure is an OSError."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode

    try:
        return Path(hf_hub_download(repository, name, revision=revision, **options.get()))
    except errors.GatedRepoError:
        reason = "it is gated, so accept its terms on the hub and log in with `hf auth login`"
    except errors.RepositoryNotFoundError:
        reason = "there is no such repository, or it is private and you aren't logged in"
    except Exception as error:  # the client passes on the exceptions of whichever HTTP library it uses
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        # A mirror may answer 404 without the header that tells the client what is missing.
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        detail = str(cause).strip().partition("\n")[0].rstrip(".")
        reason = f"the download of {name} failed ({detail})"
        if is_offline_mode() or options.get().get("local_files_only"):
            setting = "HF_HUB_OFFLINE" if is_offline_mode() else "local_files_only"
            reason = f"its {name} is not in the cache, and {setting} forbids downloads"
    raise OSError(reason)
