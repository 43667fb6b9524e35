"""The page, in Chromium."""

import os
import random
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from playwright.sync_api import expect, sync_playwright

from cnaps import FeatureCache
from cnaps.labelling import gallery
from cnaps.labelling.examples import LabelledFiles
from cnaps.labelling.rows import Row
from episodes.collecting import read_labelled
from episodes.hints import Hints
from episodes.images import LazyImage

PREDICT = "predict --support examples --query photos --gallery page.html --heat_maps 0"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a page offline. A script error, a dialog or a request for anything but a file fails the test."""
    contexts, problems = [browser.new_context(offline=True)], []

    def open_page(name="page.html", **device):
        contexts.extend([browser.new_context(offline=True, **device)] if device else [])
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(("file:", "blob:")) or problems.append(sent.url))
        page.goto(Path(name).absolute().as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def name_class(page, name):
    page.keyboard.type(name)
    press(page, "Enter")


def rename(page, old, new):
    page.locator("#edit").click()
    page.get_by_label(f"New name for {old}", exact=True).fill(new)
    press(page, "Enter Escape")


def chips(page):
    """Each class with its count."""
    parts = (page.locator(f"#classes {tag}").all_text_contents() for tag in ("bdi", "small"))
    return {name: int(count) for name, count in zip(*parts, strict=True)}


def saved(page):
    """Save the CSV to a folder far from the images, and give its labels as `--support` reads them."""
    with page.expect_download() as download:
        press(page, "Control+s")
    file = Path("home/Downloads", download.value.suggested_filename)
    download.value.save_as(file)
    shutil.copy(file, file.with_name("latest.csv"))
    found = read_labelled(file, Hints(distinct_labels=True))
    return {image.name: label for image, label in zip(found.images, found.labels, strict=True)}


def paths(page):
    return page.locator("#grid figure").evaluate_all("cards => cards.map(card => card.title)")


def test_the_keyboard_labels_and_the_edits_survive_a_reload(cnaps, visit, table):
    cnaps(f"{PREDICT} --out labels.csv")
    page, rows = visit(), {str(Path(row["path"]).absolute()): row for row in table("labels.csv")}
    order = paths(page)
    assert [rows[path]["confidence"] for path in order] == sorted(row["confidence"] for row in rows.values())
    press(page, "Alt+2 Alt+0 Shift+ArrowRight")
    name_class(page, "fox")
    press(page, "ArrowRight Enter Alt+1 Alt+1 Control+z")
    expected = {0: "dog", 1: "_unknown", 2: "fox", 3: "fox", 5: rows[order[5]]["label"], 6: "cat"}
    assert saved(page) == {order[index]: label for index, label in expected.items()}

    page.reload()
    expect(page.locator("#status")).to_have_text("6 labelled")
    press(page, "Control+z " * 4 + "Control+y")
    assert chips(page) == {"cat": 8, "dog": 9, "emu": 8}
    assert saved(page) == {order[0]: "dog", order[1]: "_unknown"}


def test_the_mouse_selects_many_and_the_next_page_keeps_the_corrections(cnaps, visit):
    cnaps(PREDICT)
    page = visit()
    order, cards = paths(page), page.locator("#grid figure")
    cards.nth(1).click()
    cards.nth(3).click(modifiers=["Shift"])
    cards.nth(6).click(modifiers=["Control"])
    page.get_by_role("button", name="emu").click()
    first = saved(page)
    assert first == {order[index]: "emu" for index in (1, 2, 3, 6)}

    cnaps(f"{PREDICT} --overwrite".replace("examples", "examples home/Downloads/latest.csv"))
    page.reload()
    assert set(paths(page)) == set(order) - first.keys()
    press(page, "Control+a Alt+2")
    assert saved(page) == dict.fromkeys(set(order) - first.keys(), "dog")


def test_an_image_is_enlarged_beside_its_nearest_examples_and_the_truth_is_a_matrix(cnaps, visit, table):
    cnaps(PREDICT.replace("--heat_maps 0", "--truth photos --out labels.csv"))
    page = visit()
    page.locator("#grid figure[title$='dog/2.png']").dblclick()
    expect(page.locator("#heat")).to_have_text("Evidence for dog")
    expect(page.locator("#nearest b")).to_have_text(["dog"] * 4)
    expect(page.locator("#subject img").first).to_have_attribute(
        "src", Path("photos/dog/2.png").absolute().as_uri()
    )
    press(page, "Escape")
    expect(page.locator("#large")).to_be_hidden()
    expect(page.locator("#confusion tr").nth(2).locator("> *")).to_have_text(["dog", "", "4", ""])
    expect(page.locator("#confusion th[scope=row] bdi")).to_have_text(["cat", "dog", "emu", "fox"])
    for target, name in (
        ("#confusion [title='True dog taken for dog']", "dog"),
        ("#confusion [title='True emu']", "emu"),
        ("[data-view=wrong]", "fox"),
    ):
        page.locator(target).click()
        expect(page.locator("#grid .truth")).to_have_text([f"true: {name}"] * 4)
    page.locator("[data-view=unknown]").click()
    flagged = sum(row["unknown"] == "true" for row in table("labels.csv"))
    expect(page.locator("#grid .truth")).to_have_text(["true: fox"] * flagged)
    expect(page.locator("#confusion th[scope=col]")).to_have_text(["cat", "dog", "emu"])
    for width in (360, 1300):
        page.set_viewport_size({"width": width, "height": 700})
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator("#confusion")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_pile_without_labels_gets_its_first_ones(cnaps, visit):
    cnaps("suggest --query photos --count 4 --gallery page.html")
    page = visit()
    press(page, "Enter Space")
    expect(page.locator("#nearest figure")).to_have_count(3)
    for path in paths(page):
        name_class(page, Path(path).parent.name)
    assert len(saved(page)) == 4
    assert "(12 of 12)" in cnaps("predict --support home/Downloads/latest.csv --query photos --truth photos")


def test_no_word_sets_off_a_command_or_replaces_a_label(cnaps, visit):
    cnaps("suggest --query photos --count 9 --gallery page.html")
    page, downloads = visit(), []
    page.on("download", downloads.append)
    words = ["hat", "blouse", "trousers", "10 cent", "0", "éclair", "lamp", "Hat", "ha"]
    for word in words:
        page.keyboard.type("x")
        press(page, "Backspace Backspace Delete")
        name_class(page, word)
    name_class(page, "one too many")
    expect(page.locator("#message")).to_contain_text("Nothing was labelled")
    expected = dict(zip(paths(page), map(str.lower, words), strict=True))
    assert not downloads and saved(page) == expected

    press(page, "ArrowLeft")
    page.keyboard.type("HAT")
    expect(page.locator("#offers li")).to_have_text(["hat", "HAT new class"])
    press(page, "ArrowDown Enter")
    page.locator("#grid figure").first.click()
    page.keyboard.type("tr")
    press(page, "Tab Enter")
    assert saved(page) == expected | {paths(page)[8]: "HAT", paths(page)[0]: "trousers"}


def test_renaming_merging_and_deleting_reach_the_earlier_labels_and_can_be_undone(cnaps, visit, table):
    Path("first.csv").write_text("path,label\nspare/fox/4.png,fox\nspare/fox/5.png,fox")
    cnaps(PREDICT.replace("examples", "first.csv examples"))
    page = visit()
    name_class(page, "cat")
    rename(page, "cat", "lynx")
    rename(page, "fox", "Dog")
    page.locator("#edit").click()
    page.get_by_label("Delete emu").click()
    press(page, "Escape")
    assert chips(page) == {"lynx": 9, "dog": 10}
    expect(page.locator("#saving")).to_have_text("19 edits not saved")
    assert Counter(saved(page).values()) == {"lynx": 9, "dog": 2, "_unknown": 8}
    expect(page.locator("#saved-file")).to_contain_text("19 labels")
    press(page, "Control+z Control+z")
    page.reload()
    assert chips(page) == {"lynx": 9, "dog": 8, "emu": 8, "fox": 2}
    expect(page.locator("#saving")).to_have_text("10 edits not saved")
    cnaps("predict --support first.csv examples home/Downloads/latest.csv --query photos --out a.csv")
    assert {row[name] for row in table("a.csv") for name in ("label", "runner_up")} == {"lynx", "dog"}


def test_a_mislabelled_example_is_corrected_and_unsaved_edits_outlive_their_page(cnaps, visit):
    misfiled = Path("examples/cat/4.png").rename("examples/emu/misfiled.png")
    cnaps(PREDICT)
    page = visit()
    page.locator("[data-view=suspects]").click()
    expect(page.locator("#grid figcaption").first).to_contain_text("looks like cat")
    name_class(page, "cat")
    cnaps(f"{PREDICT} --overwrite".replace("examples", "examples spare"))
    page.reload()
    page.locator("#recover").click()
    assert saved(page) == {str(misfiled.absolute()): "cat"}


def test_three_rounds_on_real_photos_end_with_every_label_as_given(cnaps, visit, shared, monkeypatch):
    with tarfile.open(shared / "domains" / "monkeys.tar.gz") as archive:
        members = sorted((each for each in archive if each.isfile()), key=lambda each: each.name)
        truth, names = {}, iter(random.Random(0).sample(range(1000), 48))
        Path("pile").mkdir()
        for label in sorted({Path(each.name).parent.name for each in members})[:4]:
            for member in [each for each in members if Path(each.name).parent.name == label][:12]:
                photo = Path("pile", f"IMG_{next(names):03}.jpg").absolute()
                photo.write_bytes(archive.extractfile(member).read())
                truth[str(photo)] = label
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    given, line = {}, "suggest --query pile --model resnet18 --count 8 --heat_maps 0 --gallery page.html"
    cnaps(line)
    keyed = []  # the classes, in the order of their keys
    for number in range(3):
        page = visit()
        assert page.locator("#classes bdi").all_text_contents() == keyed
        for index, path in enumerate(paths(page)):
            if index == 2:
                name_class(page, "a slip")
                press(page, "Control+z")
            if index == 5:
                page.reload()
            name_class(page, truth[path])
            given[path] = truth[path]
        if number == 1:
            old = next(iter(given.values()))
            rename(page, old, "renamed")
            given, truth = ({k: "renamed" if v == old else v for k, v in d.items()} for d in (given, truth))
        labels, keyed = saved(page), page.locator("#classes bdi").all_text_contents()
        assert labels.items() <= given.items() and len(labels) >= 8
        more, rest = (
            each.removeprefix("cnaps ") for each in page.locator("#commands code").all_text_contents()
        )
        assert f"Took {len(labels)} labels" in cnaps(more).split("Examples from")[-1]
        cnaps(f"{rest} --sort_into sorted --overwrite")
        copies = sorted(
            (str(Path("pile", c.name).absolute()), c.parent.name) for c in Path("sorted").glob("*/*")
        )
        assert [path for path, _ in copies] == sorted(truth) and given.items() <= set(copies)
    assert {folder.name for folder in Path("sorted").glob("[!.]*")} <= {*truth.values(), "_unknown"}


def test_hostile_names_stay_text_and_come_back_unchanged(cnaps, visit):
    classes = ["<img src=x onerror=alert(1)>", "=1+1", os.fsdecode(b"caf\xe9")]
    for old, new in zip(["cat", "dog", "emu"], classes, strict=True):
        Path("examples", old).rename(Path("examples", new))
    Path("pile/<").mkdir(parents=True)
    names = [
        "</script><script>alert(1).png",
        '"a",b\'#?%41.png',
        os.fsdecode(b"\xff\xf0\x9f\x90\xa6.png"),
        "<!--.png",
    ]
    for number, name in enumerate(names):
        shutil.copy(f"photos/cat/{number}.png", f"pile/{name}")
    Path("pile/<b>broken.png").write_text("no image")
    cnaps("predict --support examples --query pile --gallery page.html --truth examples")
    page = visit()
    press(page, "Space Alt+1 Alt+2 Alt+3")
    name_class(page, "__proto__")
    expect(page.locator("#grid b").first).to_have_text(f"✓ {classes[0]}")
    expect(page.locator("#unreadable dt")).to_have_text("pile/<b>broken.png")
    found = saved(page)
    assert found.keys() == {str(Path("pile", name).absolute()) for name in names}
    assert set(found.values()) == {*classes, "__proto__"}


def test_a_large_page_draws_a_part_at_a_time_and_says_what_it_leaves_out(project, visit, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_IMAGES", 300)
    rows = [Row(f"{number}.png", "cat", 1 - number / 1000, "dog", 0.0) for number in range(320)]
    answers = [(LazyImage(row.path), row) for row in rows + [Row("broken.png", error="why")] * 25]
    made = gallery.Gallery("Predictions", LabelledFiles({}, []), Hints())
    made.show_least_certain(answers)
    made.write(Path("page.html"), FeatureCache())
    page = visit()
    expect(page.locator("#lead")).to_contain_text("leaves out the 20 most certain")
    expect(page.locator("#unreadable p")).to_contain_text("The first 20 of 25")
    press(page, "PageDown PageDown Control+a")
    assert [Path(path).stem for path in paths(page)] == [str(number) for number in range(79, 19, -1)]
    name_class(page, "dog")
    page.locator("#filter").select_option(label="dog (300)")
    expect(page.locator("#page")).to_have_text("1–120 of 300")


def test_accept_gives_the_label_that_the_matrix_shows_and_the_summary_follows_a_merge(cnaps, visit):
    cnaps(f"{PREDICT} --truth photos --unknown_rate 0.9")
    page = visit()
    page.locator("#confusion [title='True dog taken for dog']").click()
    page.locator("#all").click(), page.locator("#accept").click()
    assert list(saved(page).values()) == ["dog"] * 4
    rename(page, "dog", "cat")
    expect(page.locator("#confusion [title='True cat taken for cat']")).to_have_text("8")


def test_an_edit_changes_only_what_the_user_is_looking_at(cnaps, visit):
    cnaps(PREDICT)
    page = visit(viewport={"width": 620, "height": 600})
    order, cards, dog = paths(page), page.locator("#grid figure"), page.locator("#classes button").nth(1)
    page.evaluate("scrollTo(0, 1e5)")
    dog.click()
    expect(page.locator("#message")).to_contain_text("Nothing was labelled")
    cards.nth(14).click(modifiers=["Control"]), cards.nth(15).click(modifiers=["Control"]), dog.click()
    expect(page.locator("#message")).to_contain_text("Labelled 2 images “dog”. Further up, 14 images")
    cards.nth(0).click(), dog.dblclick()
    page.locator("#filter").focus()
    page.keyboard.type("emu\n"), press(page, "Escape")
    page.locator("#edit").click(), page.get_by_label("Delete cat").dblclick()
    press(page, "Control+z")
    assert page.evaluate("document.activeElement.closest('dialog') !== null")
    page.get_by_label("New name for emu").fill("rhea"), page.locator("#done").click()
    expect(page.locator("#classes bdi")).to_have_text(["cat", "dog", "rhea"])
    assert {k: v for k, v in saved(page).items() if v != "rhea"} == {order[i]: "dog" for i in (0, 14, 15)}


def test_typing_makes_no_class_by_accident(cnaps, visit):
    cnaps(PREDICT)
    page = visit()
    name_class(page, "None of them"), name_class(page, "unknown")
    page.keyboard.type("wom"), page.locator("#grid figure").nth(5).click(), press(page, "Enter")
    assert list(chips(page)) == ["cat", "dog", "emu"] and list(saved(page).values())[:2] == ["_unknown"] * 2
    page.locator("#grid figure").nth(2).click(), page.keyboard.type("CAT"), press(page, "ArrowDown Enter")
    page.locator("#alike button").click()
    expect(page.locator("#alike")).to_be_hidden()


def test_a_download_that_never_arrived_loses_no_label(cnaps, visit):
    cnaps(PREDICT)
    page = visit()
    press(page, "Alt+1 Alt+2")
    labels = saved(page)
    cnaps(PREDICT.replace("examples", "examples spare").replace("page.html", "next.html"))
    page = visit("next.html")
    page.locator("#recover").click()
    assert saved(page) == labels


@pytest.mark.parametrize("size", [(375, 667), (667, 375)])
def test_a_phone_shows_an_image_and_its_taps_select_several(cnaps, visit, size):
    cnaps(f"{PREDICT} --truth photos")
    page = visit(viewport={"width": size[0], "height": size[1]}, has_touch=True, is_mobile=True)
    for each in ("#grid img", "#all", "#save"):
        expect(page.locator(each).first).to_be_in_viewport(ratio=1)
    page.locator("#grid figure").nth(1).tap(), page.locator("#grid figure").nth(2).tap()
    page.locator("#classes button").first.tap()
    assert saved(page) == dict.fromkeys(paths(page)[1:3], "cat")


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_actions_saves_exactly_the_labels_on_the_screen(cnaps, visit, seed):
    cnaps(PREDICT)
    page, rng = visit(), random.Random(seed)
    keys = ["Enter", "Alt+1", "Alt+2", "Alt+0", "Delete", "Control+z", "Control+y", "Control+a", "ArrowRight"]
    keys += [
        "Shift+ArrowRight",
        "ArrowUp",
        "Shift+Space",
        "Escape",
        "x",
        "x Enter",
        "Space Alt+3 Escape Escape",
    ]
    for _ in range(50):
        if (choice := rng.random()) < 0.62:
            press(page, rng.choice(keys))
        elif choice < 0.94 and page.locator("#grid").is_visible():
            card = page.locator("#grid figure").nth(rng.randrange(16))
            card.dispatch_event(
                "click", {"detail": 1} | rng.choice([{}, {"ctrlKey": True}, {"shiftKey": True}])
            )
        elif choice < 0.97:
            page.reload()
        else:
            rename(page, rng.choice(list(chips(page))), f"name {rng.randrange(3)}x")
    page.reload(), page.locator("#grid figure").first.click(), press(page, "Alt+1")
    cards = page.locator("#grid figure:has(.labelled)")
    shown = dict(
        cards.evaluate_all("all => all.map(c => [c.title, c.querySelector('b').textContent.slice(2)])")
    )
    labels = {k: v.replace("_unknown", "none of them") for k, v in saved(page).items() if "photos" in k}
    assert labels == shown


def test_an_audits_page_proposes_nothing_and_its_command_counts_the_pile(cnaps, visit):
    cnaps("suggest --support examples --query photos --audit 5 --gallery page.html")
    page = visit()
    expect(page.locator("#grid figure b")).to_have_text(["no label"] * 5)
    press(page, "Alt+1 Alt+2 Alt+3 Alt+0 Alt+1")
    assert len(saved(page)) == 5
    line = page.locator("#commands code").text_content()
    assert "Counts from an audit of 5" in cnaps(line.removeprefix("cnaps ").replace("~", "home"))


def test_several_labels_are_ticked(cnaps, visit):
    tags = {"cat": "furry|small", "dog": "furry", "emu": ""}
    rows = "".join(f"{path},{tags[path.parent.name]}\n" for path in Path("examples").glob("*/*"))
    Path("tags.csv").write_text("path,labels\n" + rows)
    cnaps("predict --task multi-label --support tags.csv --query photos/[ce]*/0.png --gallery page.html")
    page = visit()
    page.locator("#grid figure[title$='cat/0.png']").click()
    expect(page.locator("#classes [aria-pressed=true] bdi")).to_have_text(["furry", "small"])
    press(page, "Alt+1")
    name_class(page, "asleep, small")
    expect(page.locator("#classes [aria-pressed=true] bdi")).to_have_text(["small", "asleep"])
    page.locator("#grid figure[title$='emu/0.png']").click()
    press(page, "Enter")
    with page.expect_download() as download:
        press(page, "Control+s")
    download.value.save_as("ticked.csv")
    assert sorted(read_labelled("ticked.csv", Hints(task="multi-label")).labels) == [
        "_unknown",
        "asleep | small",
    ]
    assert "asleep: finds" in cnaps("predict --task multi-label --support tags.csv ticked.csv")


def test_finds_page_shows_the_best_first_and_its_answers_lead_on(cnaps, visit):
    cnaps("find --support examples/dog --query photos --count 6 --gallery page.html")
    page = visit()
    assert [Path(path).parent.name == "dog" for path in paths(page)] == [True] * 4 + [False] * 2
    press(page, "Alt+1 " * 4 + "Alt+2")
    saved(page)
    line = page.locator("#commands code").text_content()
    assert "11 images, from 12 yes and 1 no" in cnaps(line.removeprefix("cnaps ").replace("~", "home"))
