"""`cnaps suggest`."""

from contextlib import closing

from cnaps.classifier import Classifier
from cnaps.commands.adapting import Adapting, checked_outputs, open_cache, output_path, paths, say, with_sizes
from cnaps.commands.options.predict import Predict, Source
from cnaps.commands.options.shared import Machine, Reading, Sampling
from cnaps.commands.options.suggest import Suggest
from cnaps.config.settings import Inference
from cnaps.features.cache import FeatureCache
from cnaps.labelling.copies import is_sorted
from cnaps.labelling.examples import members
from cnaps.labelling.features import FeatureReader
from cnaps.labelling.files import absolute_name
from cnaps.labelling.gallery import MAX_IMAGES, Gallery
from cnaps.labelling.picks import Picks, pick
from cnaps.labelling.queries import find_queries
from cnaps.labelling.rows import NEAREST, Labeller, Row, nearest
from cnaps.labelling.table import write_table
from episodes.batches import UNKNOWN
from episodes.errors import counted


def run(options: Suggest, task: Source, reading: Reading, machine: Machine) -> None:
    out = output_path("--out", options.out, ".csv")
    page = output_path("--gallery", options.gallery, ".html", ".htm")
    sources = paths(options.query)
    outputs = checked_outputs([out, page], options.overwrite, task, *sources)
    adapting = Adapting(task, reading, machine, Sampling(), outputs)
    examples = adapting.examples
    # Most labels in a sorted folder are predictions, so its images may still be worth a look.
    guesses = set(filter(is_sorted, paths(task.support)))
    labelled = {key for key, each in examples.by_identity.items() if each.labelled_by not in guesses}

    with find_queries(sources, adapting.hints, labelled) as pile:
        if options.count > len(pile):
            raise ValueError(f"--count is {options.count:,}, but the pile has {counted(len(pile), 'image')}")
        with closing(open_cache(task)) as cache:
            classifier = None
            if task.classifier is not None or len(examples.classes) > 1:
                (classifier,) = members(adapting.classifier(cache, pile))
                embedder = classifier.task.embedder
            else:
                models = adapting.models(cache)
                (model,) = models.values()
                embedder = model.frozen_embedder()
                reason = ", as --support has under two classes" if task.support else ""
                say(f"Using {with_sizes(models)}{reason}")
            say(f"Picking {options.count:,} of {counted(len(pile), 'image')}")
            reader = FeatureReader(embedder, cache)
            if classifier and (fitted := classifier.task.fitted) and fitted.examples.pile is not None:
                reader.known = dict(zip(adapting.pile_contents, fitted.examples.pile, strict=True))
            others = [e.image for e in examples.by_identity.values() if e.label == UNKNOWN or not classifier]
            picks = pick(pile, options.count, reader, embedder.frozen.width, others, classifier)
            with outputs.together():
                if out:
                    write_table(out, ["path", "label"], [Row(absolute_name(i.image)) for i in picks.items])
                if page:
                    gallery = Gallery("Images to label", examples, adapting.check)
                    _show(gallery, picks, classifier, cache)
                    if classifier:
                        gallery.explain(classifier, options.heat_maps)
                    gallery.write(page, cache)
    if out:
        say(f"Fill in the {counted(len(picks.items), 'label')} in {out}, and give it as --support")
    if page:
        say(f"Label them in {page}, and give the file that it saves as --support")


def _show(gallery: Gallery, picks: Picks, classifier: Classifier | None, cache: FeatureCache) -> None:
    items = picks.items[:MAX_IMAGES]
    if classifier:
        labeller = Labeller(
            classifier, Inference(), Predict.unknown_rate, cache, gallery.examples, may_exit=False
        )
        rows = [row for (row,) in labeller.each_batch([item] for item in items)]
    else:
        features = picks.features[: len(items)]
        alike = nearest(features, features, NEAREST + 1)
        rows = [
            Row(item.image.name, content=item.content, nearest=[j for j in alike[i] if j != i][:NEAREST])
            for i, item in enumerate(items)
        ]
    gallery.shown = [(item.image, row) for item, row in zip(items, rows, strict=True)]
    gallery.lead = f"{counted(len(picks.items), 'image')} to stand for a pile of {picks.pile:,}."
    if left_out := len(picks.items) - len(items):
        gallery.lead += f" The page leaves out the last {left_out:,}, which the table has."
