"""`cnaps suggest`."""

from contextlib import closing
from itertools import islice
from pathlib import Path

from torch import Tensor

from cnaps.classifier import Classifier
from cnaps.commands.adapting import Adapting, checked_outputs, output_path, paths, refuse_other_kinds, say
from cnaps.commands.next_round import counting_command, next_commands
from cnaps.commands.options.predict import Predict, Source
from cnaps.commands.options.shared import Machine, Reading, Sampling
from cnaps.commands.options.suggest import Suggest
from cnaps.config.settings import Inference
from cnaps.labelling.audit import in_random_order
from cnaps.labelling.check import Check
from cnaps.labelling.copies import is_sorted
from cnaps.labelling.examples import LabelledFiles, members
from cnaps.labelling.file_cache import File, in_batches
from cnaps.labelling.files import absolute_name, content_of
from cnaps.labelling.gallery import MAX_IMAGES, Gallery
from cnaps.labelling.piles import pick
from cnaps.labelling.queries import find_queries
from cnaps.labelling.rows import NEAREST, Asked, Labeller, Row, nearest, write_table
from episodes.batches import UNKNOWN
from episodes.errors import counted
from episodes.hints import TYPICAL


def run(options: Suggest, task: Source, reading: Reading, machine: Machine) -> None:
    refuse_other_kinds(task, "suggest")
    out = output_path("--out", options.out, ".csv")
    page = output_path("--gallery", options.gallery, ".html", ".htm")
    sources = paths(options.query)
    outputs = checked_outputs([out, page], options.overwrite, task, *sources)
    adapting = Adapting(task, reading, machine, Sampling(), outputs)
    examples = adapting.examples
    if options.count is None:
        with outputs.together():
            _draw_audit(options, adapting, out, page)
        return
    # Most labels in a sorted folder are predictions, so its images may still be worth a look.
    guesses = set(filter(is_sorted, paths(task.support)))
    labelled = {key for key, each in examples.by_identity.items() if each.labelled_by not in guesses}

    with closing(adapting.cache) as cache, find_queries(sources, adapting.hints, labelled) as pile:
        if options.count > len(pile):
            raise ValueError(f"--count is {options.count:,}, but the pile has {counted(len(pile), 'image')}")
        classifier = None
        if task.classifier is not None or len(examples.classes) > 1:
            (classifier,) = members(adapting.classifier(pile))
            classifier.early_exit = None  # every image's full features are needed anyway
        elif task.support:
            say("There is no classifier yet, as --support has under two classes")
        typical = list(islice(pile, None, None, len(pile) // TYPICAL + 1))
        embedder = (
            classifier.task.embedder if classifier else adapting.models()[0].frozen_embedder(examples=typical)
        )
        say(f"Picking {options.count:,} of {counted(len(pile), 'image')}")
        others = [e.image for e in examples.by_identity.values() if e.label == UNKNOWN or not classifier]
        picks, features, readable = pick(pile, options.count, embedder, classifier, cache, others)
        with outputs.together():
            if out:
                write_table(out, ["path", "label"], [Row(absolute_name(file)) for file in picks])
            if page:
                shown, gallery = (
                    picks[:MAX_IMAGES],
                    Gallery("Images to label", examples, embedder.preprocessing.hints, adapting.check),
                )
                gallery.pile, gallery.commands = sources, next_commands(task.support)
                gallery.shown = list(zip(shown, _rows(shown, features, classifier, adapting), strict=True))
                gallery.lead = f"{counted(len(picks), 'image')} to stand for a pile of {readable:,}."
                if left_out := len(picks) - len(shown):
                    gallery.lead += f" The page leaves out the last {left_out:,}, which the table has."
                if classifier:
                    gallery.explain(classifier, options.heat_maps)
                gallery.write(page, cache)
    if out:
        say(f"Fill in the {counted(len(picks), 'label')} in {out}, and give it as --support")
    if page:
        say(f"Label them in {page}. Once you save, it shows the next command")


def _draw_audit(options: Suggest, adapting: Adapting, out: Path | None, page: Path | None) -> None:
    """Its page proposes nothing, so that the classifier's mistakes don't slip into the truth."""
    sources, examples, count = paths(options.query), adapting.examples, options.audit or 0
    if page and count > MAX_IMAGES:
        raise ValueError(f"a page holds at most {MAX_IMAGES:,} images: give --out alone")
    with closing(adapting.cache) as cache, find_queries(sources, adapting.hints, examples.listed) as pile:
        if len(drawn := list(islice(in_random_order(pile, adapting.learned_label), count))) < count:
            raise ValueError(
                f"--audit is {count:,}, but the pile has {counted(len(drawn), 'image')} to draw from"
            )
        say(f"Drew {count:,} of {counted(len(pile), 'image')} at random. Label all, for `predict --audit`")
        if out:
            write_table(out, ["path", "label"], [Row(absolute_name(image)) for image in drawn])
        if page:
            saved = adapting.saved.classes if adapting.saved else []
            check = Check("", sorted({*examples.classes, *map(str, saved)}), {})
            gallery = Gallery("Audit", LabelledFiles({}, []), adapting.hints, check, download="audit")
            gallery.pile, gallery.commands = [page], counting_command()
            gallery.shown = [(image, Row(image.name, content=content_of(image))) for image in drawn]
            gallery.lead = f"{counted(count, 'image')} drawn at random from {len(pile):,}. Label every one."
            gallery.write(page, cache)


def _rows(
    files: list[File], features: Tensor, classifier: Classifier | None, adapting: Adapting
) -> list[Row]:
    """The classifier's answers or, without one, the files that are most like each."""
    if classifier:
        labeller = Labeller(
            classifier, Inference(), Asked(Predict.unknown_rate), adapting.cache, adapting.examples
        )
        return [row for rows in labeller.each_batch(in_batches(files, labeller.batch_size)) for row in rows]
    alike = nearest(features[: len(files)], features[: len(files)], NEAREST + 1)
    others = ([j for j in own if j != i][:NEAREST] for i, own in enumerate(alike))
    return [
        Row(file.name, content=file.content, nearest=own) for file, own in zip(files, others, strict=True)
    ]
