import re

from cnaps.labelling.gallery import Gallery
from cnaps.labelling.rows import Row


def test_the_page_shows_the_least_certain_and_counts_the_rest(tmp_path, birds):
    image = str(birds / "test/test_0/0.png")
    confidences = [0.5 + (number * 37 % 100) / 200 for number in range(100)]
    rows = [Row(image, "<script>", value, "a&b", 1 - value, [], 0.1) for value in confidences]
    rows += [Row(f"<img src=x>{number}\udcff", error="<i>broken") for number in range(25)]
    gallery = Gallery(["<script>", "a&b"])
    assert list(gallery.watch(rows)) == rows
    gallery.write(tmp_path / "page.html", "<u>check")

    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.findall(r"<b>(.*?)</b>", page) == [f"{value:.1%}" for value in sorted(confidences)[:48]]
    assert "The 48 least certain of 100 images" in page and "The first 20 of 25" in page
    assert page.count('src="data:image/jpeg') == 48
    assert not re.search(r"<script|<img src=x|<i>|<u>|a&b|https?:", page)
    assert "&lt;script&gt;" in page


def test_many_classes_show_fewer_images_each():
    assert [Gallery(range(way)).per_class for way in (25, 100, 1000)] == [48, 12, 6]
