"""Each command's settings, from which its flags, help and config file come. No torch here."""

from dataclasses import dataclass, field

from cnaps.config import Precision, check_at_least


def _check_way(way: list[int] | None) -> None:
    if way and min(way) < 2:
        raise ValueError(f"a task needs at least two classes, so way can't be {min(way)}")


@dataclass(frozen=True, kw_only=True)
class Data:
    """Datasets.

    Args:
        data: Class folders, Meta-Dataset records, packed files, manifests, or folders of several datasets.
        split_seed: Seeds the class split of a dataset that has no splits.
        min_images: Leave out classes with fewer images than this.
        skip_corrupt: Check every image first, and leave out the unreadable ones.
    """

    data: list[str]
    split_seed: int = 0
    min_images: int = 1
    skip_corrupt: bool = False


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how the networks run.

    Args:
        device: auto, cpu, cuda, cuda:N or mps.
        precision: The backbone's number format. auto is bfloat16 on CUDA, and float32 elsewhere.
        chunk_size: Images that go through the network at once. It changes memory, not results.
    """

    device: str = "auto"
    precision: Precision = "auto"
    chunk_size: int = 32

    def __post_init__(self) -> None:
        check_at_least(1, self, "chunk_size")


@dataclass(frozen=True, kw_only=True)
class Train:
    """Meta-train a model on episodes.

    Args:
        out: The run folder.
        model: Start from this run, model file or shipped model, and not from a new model.
        resume: Go on from the checkpoint in the run folder, with the settings saved there.
        overwrite: Replace a run that is already in the run folder.
        image_size: The side that images are resized to. By default it suits the backbone.
        way: Classes in a task: a number, or the two ends of a range.
        shot: Support images of each class: a number, or the two ends of a range.
        query: Queries of each class.
        variable: Follow Meta-Dataset's variable protocol, and ignore way, shot and query.
        max_way: The largest way of the variable protocol.
        max_support: The largest support set of the variable protocol.
        weights: The relative frequency of each dataset. They are equal by default.
        augment: Give each training image a random crop and colour change.
        valid_tasks: Tasks from the validation classes that choose the best model and calibrate it.
        workers: Processes that load tasks. With 0 the trainer loads them itself.
    """

    out: str
    model: str | None = None
    resume: bool = False
    overwrite: bool = False
    image_size: int | None = None
    way: list[int] = field(default_factory=lambda: [5, 12])
    shot: list[int] = field(default_factory=lambda: [1, 4])
    query: int = 2
    variable: bool = False
    max_way: int = 50
    max_support: int = 500
    weights: list[float] | None = None
    augment: bool = False
    valid_tasks: int = 60
    workers: int = 1

    def __post_init__(self) -> None:
        check_at_least(0, self, "valid_tasks", "workers")
        _check_way(self.way)


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    """Measure accuracy and calibration, for one model or several on the same tasks.

    Args:
        out: The folder for tasks.csv, summary.json and report.html.
        model: Runs, model files, checkpoints of the original, or shipped models.
        frozen: Baselines: a frozen backbone with each of these heads (ridge, mahalanobis, prototype).
        ensemble: Also evaluate the mean of the models.
        backbone: Where the models' backbone is now. Baselines use the first model's, or this one.
        image_size: Run everything at this size, and not at each model's own.
        frozen_size: Run the baselines at this size.
        split: train, valid, test or all.
        way: Classes in a task: a number or a range. Without it, Meta-Dataset's variable way.
        shot: Support images of each class: a number or a range. Without it, Meta-Dataset's uneven shots.
        query: Queries of each class. Without it, 10 or as many as the task's smallest class allows.
        tasks: Tasks from each dataset.
        outsiders: Images of other classes to add to each task, for the AUROC of the novelty score.
        overwrite: Replace results that are already in the folder.
    """

    out: str
    model: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    ensemble: bool = False
    backbone: str | None = None
    image_size: int | None = None
    frozen_size: int | None = None
    split: str = "test"
    way: list[int] | None = None
    shot: list[int] | None = None
    query: int | None = None
    tasks: int = 100
    outsiders: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_at_least(1, self, "tasks")
        check_at_least(0, self, "outsiders")
        _check_way(self.way)
        if not (self.model or self.frozen):
            raise ValueError("nothing to evaluate: give --model, or --frozen with a head such as ridge")
        if self.ensemble and len(self.model) < 2:
            raise ValueError("--ensemble needs at least two models")


@dataclass(frozen=True, kw_only=True)
class Task:
    """Where the classifier comes from.

    Args:
        support: The labelled examples: a folder with a subfolder for each class.
        classifier: A saved classifier, in place of the examples.
        model: A run, a model file or a shipped model, by default dinov2-small. Several make an ensemble.
        backbone: A folder that holds the backbone, if it isn't in the hub's cache.
        image_size: The side that images are resized to: 224 for dinov2-small, and else the model's own.
        skip_corrupt: Leave out unreadable examples.
    """

    support: str | None = None
    classifier: str | None = None
    model: list[str] = field(default_factory=list)
    backbone: str | None = None
    image_size: int | None = None
    skip_corrupt: bool = False

    def __post_init__(self) -> None:
        if (self.support is None) == (self.classifier is None):
            raise ValueError("give either --support with a folder of examples, or --classifier")
        given = {"model": self.model, "image_size": self.image_size, "skip_corrupt": self.skip_corrupt}
        for name, value in given.items():
            if self.classifier is not None and value:
                raise ValueError(f"--{name} needs --support: a saved classifier is already adapted")


@dataclass(frozen=True, kw_only=True)
class Predict:
    """Label new images from a few examples.

    Args:
        query: Images, or folders to search for them. Without any, the examples are only checked.
        out: The table of labels: a .csv or .jsonl file.
        gallery: Also write an HTML page of the results by class, least certain first.
        save: Also write the classifier to this .safetensors file.
        overwrite: Replace output files that already exist.
    """

    query: list[str] = field(default_factory=list)
    out: str | None = None
    gallery: str | None = None
    save: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.query and self.out is None:
            raise ValueError("--query needs --out, a .csv or .jsonl file for the labels")
        if not self.query and (self.out is not None or self.gallery is not None):
            raise ValueError("--out and --gallery need --query, the images to label")


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write an adapted classifier as ONNX.

    Args:
        out: The .onnx file.
        overwrite: Replace the file if it exists.
    """

    out: str
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class Pack:
    """Decode a dataset once, into an HDF5 file that gives fast episodes.

    Args:
        source: Class folders, Meta-Dataset records or a manifest.
        out: The .h5 file.
        image_size: The side of the stored images.
        resize: antialias, or meta-dataset for models in the original's format.
        skip_corrupt: Leave out unreadable images.
        overwrite: Replace the file if it exists.
    """

    source: str = field(metadata={"positional": True})
    out: str = field(metadata={"positional": True})
    image_size: int = 84
    resize: str = "antialias"
    skip_corrupt: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Meta-train, evaluate and report on characters drawn from fonts. No dataset is downloaded.

    Args:
        out: The folder for the data, the run and the report.
        steps: Training steps.
        tasks: Test tasks.
        backbone: A hub name, or a folder that holds the backbone.
        overwrite: Replace a demo that is already in the folder.
    """

    out: str = "runs/demo"
    steps: int = 150
    tasks: int = 50
    backbone: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_at_least(1, self, "steps", "tasks")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The Monte Carlo method. What isn't given stays as the model has it."""

    noise: dict = field(default_factory=dict)
