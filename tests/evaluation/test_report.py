import base64
import io
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from PIL import Image

from cnaps.evaluation import charts
from cnaps.evaluation.report import render_report
from cnaps.evaluation.results import TaskResult
from cnaps.evaluation.summary import summarise

NAME = '<em id="x">$\\frac$ & 鳥 طائر {{ 1 }}'


class Page(HTMLParser):
    def __init__(self, results, picture=None, settings=None):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = render_report(results, summarise(results) | {"settings": settings or {}}, picture)
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def images(self):
        return {attrs["alt"]: attrs["src"] for tag, attrs in self.elements if tag == "img"}


def task(first, index=0, shots=(5, 5), dataset="birds", classes="abc"):
    """A task whose queries are all of the first class, and give it the probabilities `first`."""
    way, queries = len(shots), len(first)
    log_probs = np.log([[p] + [(1 - p) / (way - 1)] * (way - 1) for p in first])
    labels, ids = np.zeros(queries, int), np.arange(queries)
    return TaskResult(dataset, index, list(classes[:way]), np.array(shots), log_probs, labels, ids)


@pytest.fixture(scope="module")
def page():
    def tasks(first):
        return [task(first, i, shots, NAME, [NAME] * 3) for i, shots in enumerate([(1, 4), (2, 2, 9)])]

    results = {NAME: tasks([0.9, 0.1, 0.2, 0.2]), "new": tasks([0.9, 0.8, 0.8, 1e-9])}
    return Page(results, lambda dataset, image_id: Image.new("L", (448, 224)), {"data": {NAME: NAME}})


def test_every_chart_is_there_and_nothing_is_fetched(page):
    titles = {alt.split(":")[0] for alt, src in page.images().items() if "svg" in src[:20]}
    assert titles == {
        "Reliability diagram",
        "Box plot of task accuracy",
        "Accuracy against shot",
        "Accuracy against way",
        "Risk-coverage curve",
    }
    anchors = {f"#{attrs['id']}" for _, attrs in page.elements if "id" in attrs}
    links = [attrs[key] for _, attrs in page.elements for key in ("src", "href") if key in attrs]
    assert all(link.startswith("data:") or link in anchors for link in links)
    assert not re.search(r"<script|@import|url\(", page.source)


def test_names_stay_text(page):
    assert "em" not in {tag for tag, _ in page.elements}
    assert f"data.{NAME}" in page.text
    assert f"✓\xa0{NAME}" in page.text
    assert f"Reliability diagram: {NAME}" in page.images()


def test_differences_are_judged_in_each_figures_own_direction(page):
    cells = re.findall(r'<td class="(better|worse|unclear)">([+−])', page.source)
    accuracy, _, nll, brier = cells
    assert (accuracy, nll, brier) == (("better", "+"), ("worse", "+"), ("better", "−"))


def test_pictures_are_embedded_small(page):
    data = base64.b64decode(page.images()[f"Image 3 of {NAME}"].partition(",")[2])
    assert Image.open(io.BytesIO(data)).size == (128, 64)


def test_mistakes_are_ranked_and_distinct_and_outlive_a_missing_picture(caplog):
    def picture(dataset, image_id):
        if image_id == 2:
            raise FileNotFoundError("moved")
        return Image.new("RGB", (8, 8))

    # Images 3 and 4 both round to a confidence of 1.
    first = [0.999, 0.3, 0.1, 1e-30, 1e-40, 0.4, 0.45, 0.35]
    page = Page({"m": [task(first), task([0.999, 0.2], index=1)]}, picture)
    listed = re.findall(r"task\xa0(\d), image\xa0(\d)", page.text)
    assert listed == [("0", "4"), ("0", "3"), ("0", "2"), ("1", "1"), ("0", "7"), ("0", "5")]
    assert [alt.split()[1] for alt in page.images() if alt.startswith("Image")] == ["4", "3", "1", "7", "5"]
    assert "moved" in caplog.text


@pytest.mark.filterwarnings("error")
def test_one_perfect_task():
    page = Page({"m": [task([0.9])]})
    assert "No mistakes" in page.text
    assert "same shot and way" in page.text
    assert "Comparison" not in page.text


def test_accuracy_is_plotted_against_the_true_class_shot_and_the_way():
    tasks = [task([0.9, 0.1], shots=(1, 9)), task([0.9], shots=(3, 1, 1)), task([0.1] * 3, shots=(4, 1, 1))]
    assert charts.by_shot([tasks]).axes[0].lines[0].get_xydata().tolist() == [[1, 50], [3.75, 25]]
    assert charts.by_way([tasks]).axes[0].lines[0].get_xydata().tolist() == [[2, 50], [3, 50]]


def test_charts_neither_use_nor_change_the_users_style():
    models = [[task([0.9, 0.1])]]
    expected = charts.svg(charts.spread, models)
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "red"}):
        assert charts.svg(charts.spread, models) == expected
        assert matplotlib.rcParams["font.size"] == 30
