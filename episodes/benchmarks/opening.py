"""A benchmark's datasets, found or downloaded and checked against the published ones, and its tasks."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from episodes.benchmarks.layouts import Found, difference, facts, synsets_above
from episodes.benchmarks.sources import BENCHMARKS, CLASSIC, META_DATASET, Download, Figure, Source, published
from episodes.catalog import Catalog, ClassEntry, Hierarchy
from episodes.dataset import Dataset
from episodes.errors import DataError, MissingSplit, log
from episodes.files import PARTIAL
from episodes.finding import listing
from episodes.naming import SPLITS, split_named
from episodes.sampling.sequence import Episodes

_DEPTH = 3  # as in cifarfs/cifar100/, or a download's dtd/dtd/


@dataclass(frozen=True, eq=False, kw_only=True)
class OfficialCatalog(Catalog):
    """A catalog that knows which benchmark it is a copy of."""

    source: Source

    @property
    def splits(self) -> list[str]:
        """All of the benchmark's, although only one was read."""
        return list(self.source.images)


def open_benchmark(
    name: str, root: str | os.PathLike[str], split: str | None = "test", download: bool | str = False
) -> list[Dataset]:
    """One split of each of a benchmark's datasets that `root` holds. See `benchmark` for the arguments."""
    sources = next((each for known, each in BENCHMARKS.items() if _plain(known) == _plain(name)), None)
    if sources is None:
        raise DataError(f"unknown benchmark {name!r}: choose from {', '.join(BENCHMARKS)}")
    if not (chosen := split_named(str(split))):
        raise DataError(f"a benchmark's split is 'train', 'valid' or 'test', not {split or 'all'!r}")
    if isinstance(download, str) and not download.startswith(("http://", "https://")):
        raise DataError(f"download takes true, false or a mirror's web address, not {download!r}")
    if not (having := [source for source in sources if chosen in source.images]):
        raise MissingSplit(f"{name} has no {chosen} split")
    folder = Path(root).expanduser().absolute()
    opened = {source.name: _open(source, folder, chosen, download) for source in having}
    datasets = [dataset for dataset in opened.values() if dataset is not None]
    if not datasets:
        way_out = ", or add --download (download=True in Python)" if any(s.downloads for s in having) else ""
        raise DataError(
            f"{folder} holds no {chosen} split of {name} in a known layout: give the folder that its "
            f"archives were unpacked in{way_out}"
        )
    if absent := [each for each, dataset in opened.items() if dataset is None]:
        log.warning(f"{folder} lacks {', '.join(absent)} from Meta-Dataset's official {chosen} list")
    for sentence in filter(None, map(how_it_differs, datasets)):
        log.warning(sentence)
    return datasets


def source_of(dataset: Dataset) -> Source | None:
    return dataset.catalog.source if isinstance(dataset.catalog, OfficialCatalog) else None


def how_it_differs(dataset: Dataset) -> str | None:
    """A sentence, if this is a copy of a benchmark whose classes or counts aren't the published ones."""
    source, split = source_of(dataset), str(dataset.split)
    return difference(dataset, source.classes(split), source.images[split]) if source else None


def share_in_imagenet(dataset: Dataset) -> str:
    """Whether ImageNet-1k has "all" or "some" of the classes. Also for a user's copy, by its names."""
    named = (source for source in (*CLASSIC, *META_DATASET) if _plain(source.name) == _plain(dataset.name))
    if source := source_of(dataset) or next(named, None):
        return source.imagenet
    synsets = {name for split in SPLITS for name in facts("ilsvrc_2012")[split]}
    shared = sum(name in synsets for name in dataset.classes)
    return "all" if shared == len(dataset.classes) else "some" if shared else ""


def _open(source: Source, root: Path, split: str, download: bool | str) -> Dataset | None:
    found = _find(source, root, split)
    if found is None and download and source.downloads:
        files = [file for file in source.downloads if file.split in (None, split)]
        folder = root / (f"{source.folders[0]}-{split}" if files[0].split else source.folders[0])
        mirror = download if isinstance(download, str) else None
        fetch(files, folder, mirror, lambda place: _find(source, place, split) is not None)
        found = _find(source, root, split)
    if found is None:
        return None
    hierarchy: Hierarchy = "flat"
    above: dict[str, set[str]] = {}
    if source.lists == "ilsvrc_2012":
        hierarchy, above = "dag", synsets_above(split)
    elif source.lists == "omniglot":
        hierarchy, above = "two-level", {name: {name.rpartition("-")[0]} for name in found.classes}
    entries = [
        ClassEntry(name, split, keys, ancestors=tuple(sorted(above.get(name, ()))))
        for name, keys in found.classes.items()
    ]
    layout = "Meta-Dataset's split" if source in META_DATASET else "the official split"
    catalog = OfficialCatalog(source.name, entries, found.store, hierarchy, layout, source=source)
    return Dataset(catalog, split, False, catalog.splits)


def _find(source: Source, root: Path, split: str) -> Found | None:
    """Each reader tries every place before the next does, since class folders may be another benchmark's."""
    places = _places(root, source.folders, _DEPTH) if root.is_dir() else ()
    for reader, folder in product(source.readers, places):
        try:
            if found := reader(folder, split, source.classes(split)):
                return found
        except DataError:
            raise
        except (LookupError, ValueError, TypeError, OSError, EOFError) as error:
            raise DataError(
                f"{folder} holds a damaged or partial {source.name} ({type(error).__name__}: {error})"
            ) from None
    return None


def _places(folder: Path, beginnings: tuple[str, ...], depth: int) -> Iterator[Path]:
    """The folders below whose names suit the dataset, and then this one."""
    for entry in listing(folder) if depth else ():
        if _plain(entry.name).startswith(beginnings) and entry.is_dir():
            yield from _places(folder / entry.name, beginnings, depth - 1)
    yield folder


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


TASKS = 600  # from each dataset, as in most papers

_WAY, _SHOT, _QUERY = 5, 1, 15

Size = int | Sequence[int] | None


class Benchmark(Episodes):
    """Episodes from what `open_benchmark` gave. Sizes that aren't given follow the benchmark's protocol.

    Attributes:
        shape: The way, shot and query, after that.
        published: For each dataset, the figures of papers on tasks of this shape, by method.
    """

    def __init__(
        self, datasets: list[Dataset], way: Size, shot: Size, query: int | None, seed: int, **options: Any
    ) -> None:
        is_usual = not {"augment", "max_way", "max_support"} & options.keys()
        if source_of(datasets[0]) in CLASSIC:
            way, shot = _WAY if way is None else way, _SHOT if shot is None else shot
            smallest = min(len(entry.keys) for entry in datasets[0].catalog.entries)
            if query is None and isinstance(shot, int):
                query = max(1, min(_QUERY, smallest - shot))
        else:
            is_usual &= query is None
        super().__init__(datasets, way, shot, query, seed, **options)
        self.shape = (way, shot, query)
        self.published: list[dict[str, Figure]] = [
            published(source, way, shot)
            if (source := source_of(each)) and is_usual and each.split == "test"
            else {}
            for each in datasets
        ]


def benchmark(
    name: str,
    root: str | os.PathLike[str],
    split: str = "test",
    *,
    way: Size = None,
    shot: Size = None,
    query: int | None = None,
    seed: int = 0,
    download: bool | str = False,
    **options: Any,
) -> Episodes:
    """The episodes of a published benchmark, on its official split.

    A copy whose classes or number of images differ from the published ones opens with a warning, which an
    evaluation repeats under its table.

    Args:
        name: "omniglot", "mini-imagenet", "tiered-imagenet", "cifar-fs", "fc100", "cub", "meta-dataset" for
            those of its ten sources that are present, or one of them, as in "meta-dataset/omniglot".
        root: The folder that holds the unpacked downloads, or that is to get them.
        split: "train", "valid" or "test".
        way: As in `Episodes`, like `shot`, `query` and `seed`. By default tasks are 5-way and 1-shot with 15
            queries a class, and Meta-Dataset's vary as in its paper.
        download: Fetch what is missing. Give a web address to fetch the same files from a mirror.
        **options: The keyword arguments of `Episodes`. By default `length` is 600 for each dataset, and the
            train split has no end.

    Returns:
        The episodes. Their `datasets` are the split's images.

    Raises:
        DataError: If the name is unknown, the data is absent or damaged, or a download fails.

    Examples:
        >>> import shutil
        >>> from episodes import benchmark
        >>> for name in ("baby", "bed", "fox", "man", "rose"):  # a stand-in for five of the 20 test classes
        ...     _ = shutil.copytree("birds/test/test_0", f"data/cifar100/{name}")
        >>> tasks = benchmark("cifar-fs", "data", way=5, shot=1)
        >>> len(tasks), tasks.datasets[0].classes
        (600, ['baby', 'bed', 'fox', 'man', 'rose'])
    """
    datasets = open_benchmark(name, root, split, download)
    options.setdefault("length", None if datasets[0].split == "train" else TASKS * len(datasets))
    return Benchmark(datasets, way, shot, query, seed, **options)


def fetch(
    files: Sequence[Download], folder: Path, mirror: str | None, is_whole: Callable[[Path], bool]
) -> None:
    """Fetch and unpack the files in a hidden folder, and give it the name `folder` once it can be read.

    A mirror serves files of the same names. It may have packed them anew, so checksums don't apply to it.
    """
    from torchvision.datasets.utils import download_url  # slow to import

    if folder.exists() and any(folder.iterdir()):
        raise DataError(f"{folder} holds something other than this benchmark: move it, to download there")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as hidden:
        unpacked = Path(hidden, folder.name)
        for file in files:
            name = file.url.rpartition("/")[2]
            url = f"{mirror.rstrip('/')}/{name}" if mirror else file.url
            log.warning(f"downloading {url}")
            try:
                download_url(url, unpacked, name, None if mirror else file.md5)
                if name.endswith((".zip", ".tgz", ".tar.gz")):
                    # Zip files hold no links, and Python skips their members that point outside.
                    options = {} if name.endswith(".zip") else {"filter": "data"}
                    shutil.unpack_archive(unpacked / name, unpacked, **options)  # type: ignore[arg-type]
                    (unpacked / name).unlink()
            except Exception as error:  # HTTP and each kind of archive have exception types of their own
                raise DataError(f"the download of {url} failed, and nothing was kept: {error}") from None
        if not is_whole(unpacked):
            raise DataError(f"the download for {folder} doesn't hold the benchmark, and nothing was kept")
        if folder.exists():
            folder.rmdir()  # Windows replaces no folder, not even an empty one
        unpacked.replace(folder)
