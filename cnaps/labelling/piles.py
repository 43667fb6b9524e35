"""What an unlabelled pile on disk is good for: shaping a classifier, and picking images to label."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cnaps.classifier import Classifier
from cnaps.embedder import Embedder
from cnaps.ensemble import EnsembleClassifier
from cnaps.heads.pile import USEFUL_A_CLASS, sample_size
from cnaps.labelling.examples import AnyClassifier, members
from cnaps.labelling.file_cache import File, FileCache, in_batches
from cnaps.labelling.progress import with_progress
from cnaps.labelling.queries import Queries
from cnaps.labelling.rows import nearest
from cnaps.uncertainty.selection import doubt_of, next_picks
from episodes.errors import counted, log, some_of
from episodes.images import LazyImage

_FEW_SHOTS = 3


def is_worth_a_pile(classifier: AnyClassifier, queries: int) -> bool:
    """Whether the queries gain enough as a pile to be worth answers that depend on each other."""
    shots = classifier.held_out.shots
    return bool(shots.sum() < _FEW_SHOTS * len(shots)) and queries >= USEFUL_A_CLASS * len(shots)


def with_pile(
    classifier: AnyClassifier, pile: Queries, cache: FileCache, seed: int
) -> tuple[AnyClassifier, int]:
    """As `adapt(..., pile=)`, but past unreadable images. It also gives the number of images that it used."""
    order = torch.randperm(len(pile), generator=torch.Generator().manual_seed(seed))
    chosen = set(order[: sample_size(len(classifier.classes))].tolist())
    sample = [image for position, image in enumerate(pile) if position in chosen]
    shaped, used = [], 0
    for member in members(classifier):
        fitted = member.task.learned("a pile")[0]
        images = sample if fitted.model_head.gains_from_pile(fitted.examples.targets) else []
        parts = [features for _, features in embedded(images, member.task.embedder, cache, keep=True)]
        used = max(used, sum(map(len, parts)))
        shaped.append(member.with_pile(torch.cat(parts), seed) if parts else member)
    return EnsembleClassifier(shaped) if len(shaped) > 1 else shaped[0], used


def pick(
    pile: Queries,
    count: int,
    embedder: Embedder,
    classifier: Classifier | None,
    cache: FileCache,
    labelled: Sequence[LazyImage],
) -> tuple[list[File], Tensor, int]:
    """As `Classifier.suggest` or `CNAPs.suggest`, but past unreadable images, and beside `labelled` ones.

    Returns:
        The picked files, their final features [count, width], and how many of the pile were readable.
    """
    width, readable, finals, doubts = embedder.frozen.width, [], [], []
    for files, features in embedded(pile, embedder, cache):
        readable += [replace(file, pixels={}) for file in files]
        finals.append(features[:, :width].clone())  # all the views of a large pile wouldn't fit in memory
        doubts.append(
            doubt_of(classifier.predict_features(features).probs) if classifier else torch.zeros(len(files))
        )
    if not finals:
        raise ValueError("no query could be read")
    final, unwanted = torch.cat(finals), None
    examples = classifier.example_features[:, :width].cpu() if classifier else final[:0]
    known = torch.cat(
        [examples, *(features[:, :width] for _, features in embedded(labelled, embedder, cache))]
    )
    if len(known) > len(examples) > 0:
        # The classifier will always doubt what looks like an image of no class, and a label wouldn't help.
        unwanted = torch.cat([torch.tensor(nearest(part, known, 1)) for part in finals])[:, 0] >= len(
            examples
        )
    rows = next_picks(final, min(count, len(final)), known, torch.cat(doubts), unwanted)
    return [readable[row] for row in rows], final[rows], len(readable)


def embedded(
    images: Queries | Sequence[LazyImage],
    embedder: Embedder,
    cache: FileCache,
    keep: bool = False,
    warn: bool = True,
) -> Iterator[tuple[list[File], Tensor]]:
    """The readable files of each batch, and their features [n, d] on the CPU."""
    batches, problems = in_batches(with_progress(images, "embedding", len(images)), embedder.chunks.size), []
    for batch in cache.decoded(batches, [embedder]):
        problems += [f"{file}: {file.problem}" for file in batch if file.problem]
        if readable := [file for file in batch if not file.problem]:
            yield readable, cache.embed(embedder, readable, keep).cpu()
    if problems and warn:
        log.warning("Left out %s: %s", counted(len(problems), "unreadable image"), some_of(problems, 3))
