"""The table of benchmarks: how each is found, read and downloaded, and its published accuracies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from episodes.benchmarks import layouts
from episodes.benchmarks.layouts import facts


class Download(NamedTuple):
    """One file. With a `split`, only that split needs it."""

    url: str
    md5: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class Source:
    """One dataset under one official split.

    Attributes:
        name: The dataset's name in results.
        lists: The name of its file in splits/.
        folders: How the names of its folders begin, in small letters and digits. A download gets the first.
        imagenet: How much of its classes ImageNet-1k holds: "all" with their images, "some" or "".
    """

    name: str
    lists: str
    folders: tuple[str, ...]
    readers: tuple[layouts.Reader, ...]
    downloads: tuple[Download, ...] = ()
    imagenet: str = ""
    lister: Callable[[str], list[str]] | None = None

    @property
    def images(self) -> dict[str, int]:
        """The published number of images in each split."""
        return facts(self.lists)["images"]

    def classes(self, split: str) -> list[str]:
        return self.lister(split) if self.lister else facts(self.lists)[split]


# The addresses and checksums are those of torchvision, learn2learn, Torchmeta and Meta-Dataset.
_LAKE = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_ZENODO = "https://zenodo.org/record/7978538/files"
_VGG = "https://www.robots.ox.ac.uk/~vgg/data"
_ERDA = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
_OMNIGLOT = (
    Download(f"{_LAKE}/images_background.zip", "68d2efa1b9178cc56df9314c21c6e718"),
    Download(f"{_LAKE}/images_evaluation.zip", "6b91aef0f799c5bb55b94e3f2daec811"),
)
_CIFAR = (
    Download("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
)
_CUB = (
    Download(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
)
_MINI = tuple(
    Download(f"{_ZENODO}/mini-imagenet-cache-{word}.pkl", split=split)
    for split, word in (("train", "train"), ("valid", "validation"), ("test", "test"))
)
_TIERED = tuple(
    Download(f"{_ZENODO}/tiered-imagenet-{word}_{part}.pkl", split=split)
    for split, word in (("train", "train"), ("valid", "val"), ("test", "test"))
    for part in ("labels", "images_png")
)
_AIRCRAFT = (Download(f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"),)
_DTD = (Download(f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz", "fff73e5086ae6bdbea199a49dfb8a4c1"),)
_FLOWERS = (
    Download(f"{_VGG}/flowers/102/102flowers.tgz", "52808999861908f626f3c1f4e79d11fa"),
    Download(f"{_VGG}/flowers/102/imagelabels.mat", "e0620be6f572b9609742df49c70aed4d"),
)
_SIGNS = (Download(f"{_ERDA}/GTSRB_Final_Training_Images.zip"),)

_IMAGENET, _BIRDS, _FOLDERS = ("ilsvrc", "imagenet"), ("cub",), (layouts.class_folders,)
_CIFAR_FS = (layouts.listed_class_folders, layouts.cifar_batches, *_FOLDERS)
_FC100 = (layouts.fc100_pickle, layouts.cifar_batches, *_FOLDERS)
_MINI_READERS = (layouts.mini_imagenet_pickle, *_FOLDERS, layouts.mini_imagenet_lists)
_TIERED_READERS = (layouts.tiered_imagenet_pickles, *_FOLDERS)

CLASSIC = (
    Source(
        "omniglot",
        "omniglot_vinyals",
        ("omniglot",),
        (layouts.rotated_characters,),
        _OMNIGLOT,
        lister=layouts.vinyals_classes,
    ),
    Source("mini-imagenet", "mini_imagenet", ("miniimagenet",), _MINI_READERS, _MINI, "all"),
    Source(
        "tiered-imagenet", "tiered_imagenet", ("tieredimagenet", *_IMAGENET), _TIERED_READERS, _TIERED, "all"
    ),
    Source("cifar-fs", "cifar_fs", ("cifar100", "cifarfs"), _CIFAR_FS, _CIFAR, "some"),
    Source("fc100", "fc100", ("cifar100", "fc100", "cifarfs"), _FC100, _CIFAR, "some"),
    Source("cub", "cub", _BIRDS, _FOLDERS, _CUB, "some"),
)
META_DATASET = (
    Source("ilsvrc_2012", "ilsvrc_2012", _IMAGENET, (layouts.imagenet_folders,), (), "all"),
    Source(
        "omniglot",
        "omniglot",
        ("omniglot",),
        (layouts.inverted_characters,),
        _OMNIGLOT,
        lister=layouts.alphabet_classes,
    ),
    Source("aircraft", "aircraft", ("aircraft", "fgvcaircraft"), (layouts.aircraft_boxes,), _AIRCRAFT),
    Source("cu_birds", "cu_birds", _BIRDS, _FOLDERS, _CUB, "some"),
    Source("dtd", "dtd", ("dtd", "describabletextures"), _FOLDERS, _DTD),
    Source("quickdraw", "quickdraw", ("quickdraw",), (layouts.quickdraw_bitmaps,)),
    Source("fungi", "fungi", ("fungi", "fgvcfungi"), (layouts.fungi_annotations,)),
    Source(
        "vgg_flower", "vgg_flower", ("vggflower", "flowers", "102flowers"), (layouts.flower_labels,), _FLOWERS
    ),
    Source("traffic_sign", "traffic_sign", ("gtsrb", "trafficsign"), (layouts.traffic_sign_folders,), _SIGNS),
    Source("mscoco", "mscoco", ("mscoco", "coco"), (layouts.coco_boxes,), (), "some"),
)

BENCHMARKS: dict[str, tuple[Source, ...]] = {source.name: (source,) for source in CLASSIC}
BENCHMARKS["meta-dataset"] = META_DATASET
BENCHMARKS |= {f"meta-dataset/{source.name}": (source,) for source in META_DATASET}


class Figure(NamedTuple):
    """Accuracy in percent, and half the width of its 95% interval where the source gives one."""

    accuracy: float
    interval: float | None = None


_PROTONET = "ProtoNet, Conv-4 (Snell et al. 2017)"
_METAOPTNET = "MetaOptNet, ResNet-12 (Lee et al. 2019)"
_SHAPES = ((5, 1), (5, 5), (20, 1), (20, 5))

# By benchmark and method, in the order of _SHAPES.
_CLASSIC: dict[str, dict[str, list[tuple]]] = {
    "omniglot": {_PROTONET: [(98.8,), (99.7,), (96.0,), (98.9,)]},
    "mini-imagenet": {_PROTONET: [(49.42, 0.78), (68.20, 0.66)], _METAOPTNET: [(62.64, 0.61), (78.63, 0.46)]},
    "tiered-imagenet": {
        "ProtoNet, Conv-4 (Ren et al. 2018)": [(53.31, 0.89), (72.69, 0.74)],
        _METAOPTNET: [(65.99, 0.72), (81.56, 0.53)],
    },
    "cifar-fs": {
        "ProtoNet, Conv-4 (Bertinetto et al. 2019)": [(55.5,), (72.0,)],
        _METAOPTNET: [(72.0, 0.7), (84.2, 0.5)],
    },
    "cub": {"ProtoNet, ResNet-18 (Xie et al. 2022)": [(80.90, 0.43), (89.81, 0.23)]},
    "fc100": {
        "TADAM, ResNet-12 (Oreshkin et al. 2018)": [(40.1, 0.4), (56.1, 0.4)],
        _METAOPTNET: [(41.1, 0.6), (55.5, 0.6)],
    },
}
# From Meta-Dataset's leaderboard for training on all sources: means and intervals, in the sources' order.
_META_DATASET = {
    "ProtoNet (Triantafillou et al. 2020)": (
        (44.50, 79.56, 71.14, 67.01, 65.18, 64.88, 40.26, 86.85, 46.48, 39.87),
        (1.05, 1.12, 0.86, 1.02, 0.84, 0.89, 1.13, 0.71, 1.00, 1.06),
    ),
    # These three are from the README of the authors' code, which uses Meta-Dataset's own splits.
    "CNAPs with FiLM (Requeima et al. 2019)": (
        (51.3, 88.0, 76.8, 71.4, 62.5, 71.9, 46.0, 89.2, 60.1, 42.0),
        (1.0, 0.7, 0.8, 0.9, 0.7, 0.8, 1.1, 0.5, 0.9, 1.0),
    ),
    "CNAPs with autoregressive FiLM (Requeima et al. 2019)": (
        (52.3, 88.4, 80.5, 72.2, 58.3, 72.5, 47.4, 86.0, 60.2, 42.6),
        (1.0, 0.7, 0.6, 0.9, 0.7, 0.8, 1.0, 0.5, 0.9, 1.1),
    ),
    "CNAPs with TaskNorm (Bronskill et al. 2020)": (
        (50.8, 91.7, 83.7, 73.6, 59.5, 74.7, 50.2, 88.9, 56.5, 39.4),
        (1.1, 0.5, 0.6, 0.9, 0.7, 0.8, 1.1, 0.5, 1.1, 1.0),
    ),
}


def published(source: Source, way: object, shot: object) -> dict[str, Figure]:
    """By method, the papers' own figures on the test split.

    A way and shot of None stand for Meta-Dataset's variable tasks.
    """
    if source in META_DATASET:
        place, rows = META_DATASET.index(source), _META_DATASET if (way, shot) == (None, None) else {}
        return {method: Figure(means[place], halves[place]) for method, (means, halves) in rows.items()}
    return {
        method: Figure(*figure)
        for method, figures in _CLASSIC.get(source.name, {}).items()
        for shape, figure in zip(_SHAPES, figures, strict=False)
        if shape == (way, shot)
    }
