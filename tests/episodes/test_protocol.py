"""The variable protocol against 20,000 episodes of Meta-Dataset's own sampler for each split."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from episodes import Dataset, Episodes, open_dataset
from episodes.catalog import select
from episodes.sources.records import read_records

OFFICIAL = json.loads(Path(__file__).with_name("sampler_statistics.json").read_text())
DRAWS = 1500


@pytest.fixture(autouse=True)
def no_search_for_copies(monkeypatch):
    """The specs have no images, and looking for millions of them would take most of the time."""
    monkeypatch.setattr("episodes.sampling.protocol.Sampler._copies", lambda *_: [])


def check(dataset, official):
    assert len(dataset.classes) == official["classes"]
    rows = []
    for plan in map(Episodes(dataset).plan, range(DRAWS)):
        shots = np.bincount(plan.support_labels)
        rows.append((len(shots), shots.sum(), len(plan.query_ids) / len(shots), shots.min(), shots.max()))
    names = ("way", "support_size", "queries_per_class", "smallest_shot", "largest_shot")
    noise = 4 * np.sqrt(1 / DRAWS + 1 / 20_000)  # four standard errors, for a deviation of 1
    for name, values in zip(names, np.array(rows).T, strict=True):
        expected, squares = official[name], (values - values.mean()) ** 2
        assert abs(values.mean() - expected["mean"]) <= noise * expected["std"], name
        assert abs(squares.mean() - expected["std"] ** 2) <= noise * squares.std(), name
    assert np.max(rows, axis=0)[1] <= 500 and np.min(rows, axis=0)[3] >= 1


@pytest.mark.parametrize("split", ["train", "test"])
def test_statistics_of_a_flat_dataset(arrays, split):
    official = OFFICIAL["dtd"][split]
    check(open_dataset(arrays([120] * official["classes"])), official)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("name", ["fungi", "omniglot", "ilsvrc_2012"])
def test_statistics_of_the_official_specs(conformance, name, split):
    # The specs come without their records, which open_dataset would refuse.
    catalog = read_records(conformance / "specs" / name)
    check(Dataset(replace(catalog, entries=select(catalog, split, 0)), split, False), OFFICIAL[name][split])
