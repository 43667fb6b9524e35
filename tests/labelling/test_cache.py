import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps.features.disk_cache import FILE, DiskCache

PREDICT = "predict --support examples --query photos --out labels.csv --overwrite"


def vector(number):
    return torch.full((5000,), float(number))


def test_the_file_stays_under_its_limit_and_keeps_what_is_in_use(tmp_path):
    with closing(DiskCache(tmp_path, 200_000)) as cache:
        for number in range(30):
            cache.put(str(number), vector(number))
            assert torch.equal(cache.get("0"), vector(0))
            cache.flush()
            assert (tmp_path / FILE).stat().st_size <= 200_000
        assert cache.get("1") is None and torch.equal(cache.get("29"), vector(29))


def test_two_writers_at_once_lose_nothing(tmp_path, caplog):
    def write(first):
        with closing(DiskCache(tmp_path, 10**8)) as cache:
            for number in range(first, first + 60):
                cache.put(str(number), vector(number))
                cache.flush()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [0, 40]))
    with closing(DiskCache(tmp_path, 10**8)) as cache:
        assert all(torch.equal(cache.get(str(number)), vector(number)) for number in range(100))
    assert not caplog.text


def test_a_damaged_entry_is_a_miss(tmp_path):
    with closing(DiskCache(tmp_path, 10**8)) as cache:
        cache.put("key", vector(1))
    with closing(sqlite3.connect(tmp_path / FILE)) as database, database:
        database.execute("UPDATE entries SET data = zeroblob(20000)")
    with closing(DiskCache(tmp_path, 10**8)) as cache:
        assert cache.get("key") is None


def test_the_table_is_the_same_without_the_cache_and_with_a_cold_a_warm_or_a_damaged_one(
    cnaps, embedded, caplog
):
    cnaps(f"{PREDICT} --cache_gb 0")
    assert not Path("cache").exists()
    expected = Path("labels.csv").read_bytes()
    for state, images in {"cold": 40, "warm": 0, "damaged": 40, "mended": 40}.items():
        if state == "damaged":
            Path("cache", FILE).write_text("no database" * 100)
        embedded.clear()
        cnaps(PREDICT)
        assert (Path("labels.csv").read_bytes(), sum(embedded)) == (expected, images)
    assert caplog.text.count("without the cache") == 1


def test_a_cache_that_cannot_be_written_stops_nothing(cnaps, caplog, table):
    Path("cache").write_text("a file")
    cnaps(PREDICT)
    assert len(table("labels.csv")) == 16 and "without the cache" in caplog.text


def test_corrections_embed_nothing_unless_the_adaptation_is_full(cnaps, embedded, monkeypatch, table):
    cnaps(PREDICT)
    Path("fixes.csv").write_text("path,label\nphotos/fox/0.png,fox\nphotos/fox/1.png,fox")
    again = PREDICT.replace("examples", "examples fixes.csv")
    opened, read = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **more: opened.append(file.name) or read(file, **more))
    embedded.clear()
    assert "The last 2 refit only the head" in cnaps(again)
    assert not embedded and {Path(name).stem for name in opened if "photos" in name} == {"0", "1"}
    assert [row["label"] for row in table("labels.csv") if "fox" in row["path"]] == ["fox", "fox"]
    cnaps(f"{again} --full_adaptation")
    assert sum(embedded) == 26 + 14


@pytest.mark.parametrize("flag", ["--image_size 48", "--precision bfloat16", "--value_range 0 30000"])
def test_whatever_decides_the_features_is_in_the_key(cnaps, embedded, flag):
    for path in Path("photos").glob("*/*"):
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 257).save(path)
    cnaps("suggest --query photos --count 2 --out a.csv")
    cnaps(f"suggest --query photos --count 2 --out b.csv {flag}")
    assert sum(embedded) == 32


def test_the_key_is_the_content_and_not_the_name(cnaps, embedded, table):
    cnaps(PREDICT)
    Path("photos/dog").rename("photos/moved")
    shutil.copy2("spare/fox/4.png", "photos/cat/0.png")
    embedded.clear()
    before = table("labels.csv")[0]
    cnaps(PREDICT)
    assert sum(embedded) == 1 and float(table("labels.csv")[0]["novelty"]) > 2 * float(before["novelty"])


def test_fast_features_have_their_own_keys_and_a_classifier_keeps_its_mode(cnaps, embedded, table):
    cnaps(f"{PREDICT} --save plain.safetensors")
    embedded.clear()
    cnaps(f"{PREDICT} --fast --save fast.safetensors")
    assert sum(embedded) == 40
    again = "predict --query photos --out again.csv --fast --classifier"
    assert "was saved without --fast" in cnaps(f"{again} plain.safetensors", status=1)
    slow = again.replace("--fast", "--fast false")
    assert "was saved with --fast" in cnaps(f"{slow} fast.safetensors", status=1)
    cnaps(f"{again} fast.safetensors")
    assert table("again.csv") == table("labels.csv")
