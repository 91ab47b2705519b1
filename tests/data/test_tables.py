"""A table's columns are read as their author meant them, or are asked about."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robustnb as rn
from robustnb.data import tables
from robustnb.data.classes import apply_class_map

NAMES = ["ant", "bee", "fly"]


def listed(heading, row, folder=lambda n: "images", name="list.csv", **options):
    """30 pictures, whose shade is their number, in a table with `row(n, file)` for each."""
    lines = [heading] if heading else []
    for n in range(30):
        (file := Path(folder(n), f"p{n}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), n).save(file)
        lines.append(row(n, file))
    Path(name).write_text("\n".join(lines) + "\n")
    return rn.load_dataset(name, **options)


def shades(samples):
    return samples.images[:, 0, 0, 0].tolist()


def is_right(data):
    names = [data.classes[label] for label in data.whole.labels]
    return len(names) == 30 and names == [NAMES[n % 3] for n in shades(data.whole)]


def split_of(n, words=("train", "test")):
    return words[n >= 21]


@pytest.mark.parametrize(
    ("heading", "row", "options"),
    [
        ("file,label,phase", lambda n, f: f"{f},{NAMES[n % 3]},{split_of(n)}", {}),
        (
            "Usage,kind,file",
            lambda n, f: f"{split_of(n, ('Training', 'PublicTest'))},{NAMES[n % 3]},{f}",
            {},
        ),
        ("", lambda n, f: f"{f.stem},{split_of(n)},{NAMES[n % 3]}", {}),
        ("", lambda n, f: f"{f},{n},{NAMES[n % 3]},{split_of(n)}", {"label_column": 3}),
        (
            "f,label,is_valid",
            lambda n, f: f"{f},{NAMES[n % 3]},{n >= 21}",
            {"split_column": "is_valid"},
        ),
        (
            "f,label,is_train",
            lambda n, f: f"{f},{NAMES[n % 3]},{int(n < 21)}",
            {"split_column": "IS TRAIN"},
        ),
        (
            "id,ant,bee,fly,set",
            lambda n, f: f"{f.stem},{','.join(map(str, np.eye(3)[n % 3]))},{split_of(n)}",
            {},
        ),
    ],
)
def test_a_tables_own_split_is_obeyed(heading, row, options):
    data = listed(heading, row, **options)
    assert is_right(data) and shades(data.test) == list(range(21, 30))


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("file,label,source", ("+,lab test", "-,train yard")),
        ("file,label,status", ("a,valid", "b,valid")),
        ("file,survival", ("0", "1")),
        ("0,1", ("0", "1")),
        ("file,vehicle", ("train", "train", "bus")),
    ],
)
def test_other_words_are_no_splits(heading, cells):
    data = listed(heading, lambda n, file: f"{file},{cells[n % len(cells)]}")
    assert (len(data.train_labels), len(data.test_labels), len(data.classes)) == (24, 6, 2)


def test_splits_in_paths_are_obeyed_but_trains_are_a_class():
    def row(n, file):
        return f"{file},{NAMES[n % 3]}"

    assert shades(listed("file,label", row, lambda n: f"training_data/{split_of(n)}").test)[0] == 21
    with pytest.raises(rn.InputError, match="set split_column to none"):
        listed("file,label", row, lambda n: split_of(n, ("images", "test")))
    assert len(rn.load_dataset("list.csv", split_column="none").test_labels) == 6
    vehicles = listed(
        "file,label", lambda n, f: f"{f},{f.parent}", lambda n: ("train", "test tube")[n % 2]
    )
    assert vehicles.test_labels.bincount().tolist() == [3, 3]


@pytest.mark.parametrize(
    ("heading", "row", "message"),
    [
        ("file,label,is_valid", lambda n, f: f"{f},{n % 3},{n > 20}", "'is_valid' may hold splits"),
        ("file,label,partition", lambda n, f: f"{f},{n % 3},{n // 11}", "Line 2 .* 'partition'"),
        (
            "file,label,use",
            lambda n, f: f"{f},{n % 3},{'train' if n else 'holdout'}",
            "Line 2 .* 'use'",
        ),
        ("file,species,breed", lambda n, f: f"{f},{n % 2},{n % 3}", "Set label_column"),
        ("file,pair,label", lambda n, f: f"{f},p{29 - n}.png,{n % 3}", "Set file_column"),
        ("file,a,b", lambda n, f: f"{f},{n % 2},{int(n % 3 > 0)}", "Line 2 .* exactly one class"),
        ("file,label", lambda n, f: f"{f},n0{n % 3} {n} 2 200 300", "Line 2 .* boxes"),
        (
            "file,label",
            lambda n, f: f"{f},{('sea lion', 'cat', 'Sea_lion')[n % 3]}",
            "Line 4 .* one way",
        ),
        ("file;label", lambda n, f: f"{f};{('0', '1', '1,000')[n % 3]}", "Line 4 .* separator"),
        ("file,label", lambda n, f: f"{f},{'about 1' if n == 5 else n % 2}", "Line 7 .* alone"),
        ("file,label", lambda n, f: f"{f},cat" + ", tabby" * (n == 4), "Line 6 .* more cells"),
        *[
            (
                "file,label",
                lambda n, f, odd=odd: f"{f},{odd if n == 5 else n % 2}",
                "Line 7 .* no label",
            )
            for odd in ("NaN", "NA", "n/a", "#N/A", "#DIV/0!", "None", "?")
        ],
    ],
)
def test_an_ambiguous_table_names_the_cause(heading, row, message):
    with pytest.raises(rn.InputError, match=message):
        listed(heading, row)


def test_named_columns_settle_it_and_belong_to_tables():
    options = {"file_column": "file", "label_column": "breed"}
    assert is_right(
        listed(
            "pair,species,breed,file", lambda n, f: f"p{29 - n}.png,x,{NAMES[n % 3]},{f}", **options
        )
    )
    with pytest.raises(rn.InputError, match=r"group_column cannot be 'patient'.*'species'"):
        rn.load_dataset("list.csv", **options, group_column="patient")
    with pytest.raises(rn.InputError, match="group_column is for a CSV"):
        rn.load_dataset("digits", group_column="patient")


@pytest.mark.parametrize("inner", ["", "part_{}"])
def test_a_metadata_file_in_each_split_has_the_labels(inner):
    for split, numbers in {"train": range(21), "test": range(21, 30)}.items():
        files = {n: Path(inner.format(n % 2), f"{n}.png") for n in numbers}
        for n, file in files.items():
            Path("root", split, file).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), n).save(Path("root", split, file))
        rows = "".join(f"{file},{NAMES[n % 3]}\n" for n, file in files.items())
        Path("root", split, "metadata.csv").write_text(f"file_name,label\n{rows}")
    data = rn.load_dataset("root")
    assert is_right(data) and shades(data.test) == list(range(21, 30))


def test_a_link_into_hugging_faces_cache_is_read_beside_its_pictures():
    listed("file,label", lambda n, file: f"{file},{NAMES[n % 3]}")
    Path("blobs").mkdir()
    Path("list.csv").symlink_to(Path("list.csv").rename("blobs/0a1b2c"))
    assert is_right(rn.load_dataset("list.csv"))


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 20)
    with pytest.raises(rn.InputError, match="limit of 20 rows"):
        listed("file,label", lambda n, file: f"{file},{n % 3}")


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        ("ant,7\nbee,2\nfly,4", [7, 2, 4]),
        (",class,digit\n0,fly,4\n1,ant,7\n2,bee,2", [7, 2, 4]),
        ("index,class,output\n0,fly,4.0\n1,ant,7.0\n2,bee,2.0", [7, 2, 4]),
        ("path,imagenet_index,width\nant/1.jpg,7,9\nbee/1.jpg,2,9\nfly/a.jpg,4,9", [7, 2, 4]),
        ("index,class\n0,fly\n1,ant\n2,bee", [1, 2, 0]),
        ("class;output\nant;7\nbee;2.000\nfly;4", "2.000"),
        ("index,class,digit\n0,ant,7\n1,bee,8\n2,fly,9", "which column"),
        ("class,output\nant,7\nbee,2\nfly,4\nbee,3", "one output for 'bee'"),
    ],
)
def test_a_class_map(text, outputs):
    data = listed("file,label", lambda n, file: f"{file},{NAMES[n % 3]}")
    Path("map.csv").write_text(text)
    if isinstance(outputs, str):
        with pytest.raises(rn.InputError, match=outputs):
            apply_class_map(data, "map.csv", 10)
    else:
        whole = apply_class_map(data, "map.csv", 10).whole
        assert whole.labels.tolist() == [outputs[n % 3] for n in shades(whole)]
