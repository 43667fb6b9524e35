import base64
import io
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from PIL import Image

from cnaps.evaluation import charts, evaluate
from cnaps.evaluation.results import TaskResult
from episodes import Episodes, open_dataset
from tests.evaluation.scripted import answer, scripted

NAME = '<em id="x">$\\frac$ & 鳥 طائر {{ 1 }}'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def images(self):
        return {attrs["alt"]: attrs["src"] for tag, attrs in self.elements if tag == "img"}


def task(first, shots=(5, 5)):
    probs, labels = answer(first, shots).probs, np.zeros(len(first), int)
    return TaskResult("birds", 0, list("abc"[: len(shots)]), np.array(shots), np.log(probs), labels, labels)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    def tasks(first):
        return [answer(first, shots, NAME, [NAME] * 3) for shots in [(1, 4), (2, 2, 9)] * 5]

    out = tmp_path_factory.mktemp("report")
    scripted({NAME: tasks([0.9, 0.1, 0.2, 0.2]), "new": tasks([0.9, 0.8, 0.8, 1e-9])}, out)
    return Page(out)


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
    assert f"✓\xa0{NAME}" in page.text
    assert f"Reliability diagram: {NAME}" in page.images()


def test_differences_are_judged_in_each_figures_own_direction(page):
    cells = re.findall(r'<td class="(better|worse|unclear)">([+−])', page.source)
    accuracy, _, nll, brier = cells
    assert (accuracy, nll, brier) == (("better", "+"), ("worse", "+"), ("better", "−"))


def test_pictures_are_embedded_small_and_a_missing_one_is_left_out(tmp_path, no_charts, caplog):
    for number in range(4):
        (tmp_path / "d" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (448, 224), number).save(tmp_path / "d" / "ab"[number % 2] / f"{number}.png")

    def wrong(support, labels, query):
        gone, *_ = (n for image in query if (n := image.getpixel((0, 0))[0]) % 2)
        (tmp_path / "d" / "b" / f"{gone}.png").unlink()
        odd = {each.getpixel((0, 0))[0] % 2: label for each, label in zip(support, labels, strict=True)}
        return np.eye(2)[[odd[1 - image.getpixel((0, 0))[0] % 2] for image in query]]

    evaluate(wrong, Episodes(open_dataset(tmp_path / "d"), 2, 1, 1, length=1), tmp_path / "out")
    (source,) = (source for alt, source in Page(tmp_path / "out").images().items() if alt.startswith("Image"))
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size == (128, 64)
    assert "no such file" in caplog.text
    assert re.search(r"a/[02]\.png,\s+task", Page(tmp_path / "out").text)


def test_mistakes_are_ranked_and_distinct(tmp_path, no_charts):
    # Images 3 and 4 both round to a confidence of 1.
    scripted(
        {"m": [answer([0.999, 0.3, 0.1, 1e-30, 1e-40, 0.4, 0.45, 0.35]), answer([0.999, 0.2])]}, tmp_path
    )
    listed = [pair[::-1] for pair in re.findall(r"image (\d),\s+task\xa0(\d)", Page(tmp_path).text)]
    assert listed == [("0", "4"), ("0", "3"), ("0", "2"), ("1", "1"), ("0", "7"), ("0", "5")]


@pytest.mark.filterwarnings("error")
def test_one_perfect_task(tmp_path):
    scripted({"m": [answer([0.9])]}, tmp_path)
    page = Page(tmp_path)
    assert "No mistakes" in page.text
    assert "same shot and way" in page.text
    assert "Comparison" not in page.text


def test_accuracy_is_plotted_against_the_true_class_shot_and_the_way():
    tasks = [task([0.9, 0.1], shots=(1, 9)), task([0.9], shots=(3, 1, 1)), task([0.1] * 3, shots=(4, 1, 1))]
    assert charts.by_shot([tasks]).axes[0].lines[0].get_xydata().tolist() == [[1, 50], [3, 100], [4, 0]]
    assert charts.by_way([tasks]).axes[0].lines[0].get_xydata().tolist() == [[2, 50], [3, 50]]


def test_charts_neither_use_nor_change_the_users_style():
    models = [[task([0.9, 0.1])]]
    expected = charts.svg(charts.spread, models)
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "red"}):
        assert charts.svg(charts.spread, models) == expected
        assert matplotlib.rcParams["font.size"] == 30
