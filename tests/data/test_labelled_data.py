"""Labels stay with their records, wherever they are kept and whichever records are chosen."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import jaxrt
from jaxrt import DataError, DataOptions, JaxrtWarning
from jaxrt.calibration.parallel.sharding import share_of
from jaxrt.cli.main import main
from jaxrt.data.labels import labels_for
from jaxrt.pipelines.records import open_records

NAMES = ["Zebra", "ant", "bee eater"]  # as torchvision sorts them
# Every pixel of record n is n, and the classes come one after another.
X = np.arange(18, dtype=np.uint8).repeat(12).reshape(18, 2, 2, 3)
Y = np.arange(18) // 6
FILES = [f"{n}.png" for n in range(18)]
MIXED = np.random.default_rng(0).permutation(18).tolist()


@pytest.fixture
def model(model_of):
    return model_of(([1, 2, 2, 3], np.uint8, 1.0, 0))


def save_images(paths):
    for pixels, path in zip(X, paths, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


def class_folders(names=NAMES):
    return save_images([f"val/{names[y]}/{n}.png" for n, y in enumerate(Y)])


def table(line="{file} {y}", top="", order=MIXED):
    rows = [line.format(file=FILES[n], n=n, y=Y[n], name=NAMES[Y[n]]) for n in order]
    Path("val.txt").write_text(top + "\n".join(rows), "utf-8")
    return "val.txt"


def pairs(data, model, labels=None, shard=None, skips_bad=False, **options):
    """From each record's value to its label."""
    records = open_records(data, model, DataOptions(**options), skips_bad=skips_bad)
    truth, found = labels_for(records, labels), {}
    with share_of(records, shard) as (share, _):
        for batch in share.batches(lambda _: 4, lambda *_: None):
            values = batch.inputs[0].reshape(batch.count, -1)[:, 0]
            found |= zip(values.tolist(), truth.of(batch).tolist(), strict=True)
    if not shard and not skips_bad:
        truth.check_all_used(len(found))
    return found


def right(numbers=range(18)):
    return {n: n // 6 for n in numbers}


@pytest.fixture
def stored(write_hdf5):
    def store(form):
        """The data, and the labels if it has none of its own."""
        match form:
            case "folders":
                class_folders()
                return "val", None
            case "list":
                Path("list.txt").write_text("".join(map("{} {}\n".format, class_folders(), Y)))
                return "list.txt", None
            case "table":
                save_images([f"val/{file}" for file in FILES])
                return "val", table()
            case "npz":
                np.savez_compressed("d.npz", images=X, y=Y, classes=NAMES)
                return "d.npz", None
            case "npz files":
                Path("val").mkdir()
                for n in range(0, 18, 3):
                    np.savez(f"val/{n}.npz", images=X[n : n + 3], labels=Y[n : n + 3])
                return "val", None
            case "hdf5" | "stacked hdf5":
                with h5py.File(write_hdf5(X[:, None]) if form == "hdf5" else "data.h5", "a") as file:
                    file.update({"labels": Y} if form == "hdf5" else {"labels": Y, "images": X})
                return "data.h5", None
        batches = [[X[n : n + 5], Y[n : n + 5]] for n in range(0, 18, 5)]
        return {"array": (X, Y), "tuple": ((X, Y), None), "batches": (batches, None)}[form]

    return store


SELF_LABELLED = ["folders", "list", "npz", "hdf5", "stacked hdf5", "tuple"]


@pytest.mark.parametrize("form", [*SELF_LABELLED, "npz files", "table", "array", "batches"])
def test_every_choice_of_records_keeps_its_labels(form, stored, model):
    data, labels = stored(form)

    def chosen(**options):
        found = pairs(data, model, labels, **options)
        assert found == right(found)
        return set(found)

    assert chosen() == chosen(limit=99) == chosen(sample=99) == set(range(18))
    assert len(chosen(limit=4)) == 4
    first, rest = chosen(part=":6"), chosen(part="6:")
    assert len(first) == 6 and first != set(range(6)) and rest == set(range(18)) - first
    assert chosen(part=":50%") == chosen(part=":9") > first
    assert len(limited := chosen(part="6:", limit=5)) == 5 and limited < rest
    samples = [chosen(part="6:", sample=5, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2] and all(len(s) == 5 and s < rest for s in samples)
    shards = [chosen(part="6:", shard=(n, 2)) for n in range(2)]
    assert shards[0] | shards[1] == rest and len(shards[0]) == 6


@pytest.mark.parametrize("form", SELF_LABELLED)
def test_a_choice_is_spread_over_the_classes(form, stored, model):
    data, _ = stored(form)
    for options in ({"limit": 6}, {"sample": 6, "seed": 4}, {"part": "12:"}):
        assert sorted(pairs(data, model, **options).values()) == [0, 0, 1, 1, 2, 2]


def test_a_part_of_arrays_is_the_same_with_and_without_their_labels(model):
    scored = pairs((X, Y), model, part="6:")
    assert {*scored, *pairs(X, model, Y, part=":6")} == set(range(18))
    assert sorted(pairs((X, Y), model, part=":", limit=3).values()) == [0, 1, 2]


def test_classes_of_other_sizes_are_taken_in_proportion(model):
    assert sorted(pairs((X, Y // 2), model, limit=6).values()) == [0, 0, 0, 0, 1, 1]


def test_a_limit_takes_the_first_records_of_unsorted_data(model):
    assert list(pairs((X[MIXED], Y[MIXED]), model, limit=5)) == MIXED[:5]


def test_a_limit_that_cannot_be_spread_warns(model):
    with pytest.warns(JaxrtWarning, match="sorted by class.*first 16 records"):
        pairs(iter(X), model, Y, limit=16)
    with pytest.warns(JaxrtWarning, match="sorted by class"):
        list(open_records(zip(X, Y, strict=True), model, DataOptions(limit=16)))


@pytest.mark.parametrize("form", ["folders", "list", "table"])
def test_a_skipped_record_shifts_no_label(form, stored, model):
    data, labels = stored(form)
    chosen = sorted(pairs(data, model, labels, part="6:"))
    next(Path("val").rglob(FILES[chosen[2]])).write_text("damaged")
    assert pairs(data, model, labels, skips_bad=True, part="6:") == right(chosen[:2] + chosen[3:])


def test_a_skipped_item_shifts_no_label(model):
    items = [(X[n] if n != 7 else np.zeros(5), Y[n]) for n in range(18)]
    assert pairs(iter(items), model, skips_bad=True) == right(set(range(18)) - {7})


@pytest.mark.parametrize(
    ("line", "top"),
    [
        ("{file} {name}", ""),
        ("{y}\t{file}", ""),
        ("{file}: {y}", "My labels\n\n"),
        ('"{file}";"{name}";\r', "\ufeffFile;Class;\r\n;;\r\n"),
        ("{n},{name}", "id,breed\n"),
        ("{n},{y}", "id,label\n"),
        ("val,C:\\old\\{n}.JPG,{name},{y}", "split,path,class_name,label\n"),
        ("{n} {file} val {y}", "# row file split label\n"),
    ],
    ids=ascii,
)
def test_tables_of_files_and_labels(line, top, model):
    save_images([f"flat/{file}" for file in FILES])
    assert pairs("flat", model, table(line, top)) == right()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("\n5.png 0", ""), r"record 'val/Zebra/5\.png' has no label"),
        (("\n5.png", "\n55.png"), r"'55\.png' on line 6 matches none"),
        (("\n5.png", "\nant/5.png"), r"'ant/5\.png' on line 6 matches none"),
        (("\n5.png 0", "\n5.png 0\n5.png 1"), "line 7 has two labels"),
        (("\n5.png 0", "\n5.png"), "line 6 has no label"),
        (("\n5.png 0", "\n5.png 0.5"), r"record '5\.png' the class 0\.5"),
        (("\n5.png 0", "\n5.png ant"), "mix numbers and names"),
        (("\n5.png 0", "\n5.png 0 1"), "several columns"),
    ],
)
def test_a_table_that_does_not_fit_names_the_fault(change, message, model):
    class_folders()
    path = Path(table(order=range(18)))
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(DataError, match=message):
        pairs("val", model, path, limit=3)


def test_files_of_one_name_need_their_folders(model):
    paths = save_images([f"val/{NAMES[y]}/{n % 6}.png" for n, y in enumerate(Y)])
    assert pairs("val", model, dict(zip(paths[::-1], Y[::-1], strict=True))) == right()
    with pytest.raises(DataError, match=r"'0\.png' matches both"):
        pairs("val", model, {"0.png": 1})


def test_folders_named_by_numbers_sort_as_text(model):
    class_folders(["10", "2", "3"])
    with pytest.warns(JaxrtWarning, match="folder '10' is class 0"):
        assert pairs("val", model) == right()
    assert pairs("val", model, classes=[2, 3, 10]) == {n: (y + 2) % 3 for n, y in right().items()}


@pytest.mark.parametrize("line", ["{0} {1}", "{0}: {1}", "{1},{0}"])
def test_classes_that_carry_their_numbers_go_by_those(line, model):
    class_folders()
    Path("classes.txt").write_text("\n".join(line.format(n, NAMES[n]) for n in (1, 2, 0)))
    assert pairs("val", model, classes="classes.txt") == right()


def test_labels_are_names_where_the_classes_are_named_by_numbers(model):
    class_folders(["1", "2", "3"])
    for data in ((X, Y + 1), zip(X, Y + 1, strict=True), "val"):
        assert pairs(data, model, classes=[1, 2, 3]) == right()


def test_a_folder_too_many_or_too_high_is_named(model):
    class_folders()
    Path("val/spare").mkdir()
    with pytest.raises(DataError, match="folder 'spare' has no images"):
        pairs("val", model)
    with pytest.raises(DataError, match="its only class folder is 'val'"):
        pairs(".", model)


def test_fewer_classes_than_scores_need_their_numbers(model):
    save_images([f"val/{['n07', 'n02'][n % 2]}/{n}.png" for n in range(18)])
    with pytest.raises(DataError, match=r"2 class name.*--classes"):
        pairs("val", model)
    Path("names.txt").write_text("n07 tench, Tinca tinca\nn05 shark\nn02 goldfish\n")
    assert pairs("val", model, classes="names.txt") == {n: n % 2 * 2 for n in range(18)}
    Path("val/n07").rename("val/2")
    Path("val/n02").rename("val/1")
    assert pairs("val", model) == {n: 2 - n % 2 for n in range(18)}


def test_an_empty_folder_is_a_class_and_a_loose_image_has_none(model):
    save_images([f"val/{'ac'[n % 2]}/{n}.png" for n in range(18)])
    Path("val/b").mkdir()
    assert pairs("val", model) == {n: n % 2 * 2 for n in range(18)}
    Path("val/a/0.png").rename("val/0.png")
    with pytest.raises(DataError, match=r"'val/0\.png' is in no class folder"):
        pairs("val", model)


def test_arrays_of_labels_by_key_and_in_other_files(model):
    np.savez("d.npz", x=X, y_train=Y[::-1], y_test=np.array(NAMES)[Y])
    np.savez("truth.npz", logits=X, labels=Y)
    assert pairs("d.npz", model, "y_test") == pairs("d.npz", model, "truth.npz") == right()
    with pytest.raises(DataError, match="any of the arrays 'y_train', 'y_test'"):
        pairs("d.npz", model)


def test_a_second_input_is_no_label(model_of, read):
    model, a, b = model_of([1, 1], ([1], np.int64)), np.float32(Y[:, None] + 5), Y[::-1]
    for data in ((a, b), iter([[a, b]]), {"a": a, "b": b}):
        records = open_records(data, model)
        assert labels_for(records) is None
        assert [record[1].item() for record in records] == b.tolist()
    for item in ([a, b, Y], [[a, b], Y], ({"b": b, "a": a}, Y), {"a": a, "b": b, "labels": Y}):
        assert pairs(iter([item]), model) == {5: 0, 6: 1, 7: 2}
    np.savez("d.npz", a=a, labels=b)
    with pytest.raises(DataError, match="its keys are"):
        read("d.npz", model)


def test_a_loader_that_shuffles_and_reuses_its_buffers(model):
    random, x, y = np.random.default_rng(1), X[:3].copy(), Y[:3].copy()

    def loader():
        for rows in random.permutation(18).reshape(6, 3):
            x[:], y[:] = X[rows], Y[rows]
            yield [x, y]

    assert pairs(loader, model) == pairs(loader(), model) == pairs(loader, model, shard=(0, 1)) == right()
    with pytest.raises(DataError, match="another order each time"):
        pairs(loader, model, part=":3")


def test_labels_are_counted_against_the_records_past_a_limit(model):
    Path("list.txt").write_text("\n".join(f'"{path}"' for path in class_folders()))
    for data in (lambda: "list.txt", lambda: iter(X)):
        assert pairs(data(), model, Y, limit=5) == pairs(data(), model, Y[:5], limit=5) == right(range(5))
        for wrong in (Y[1:], np.r_[0, Y]):
            with pytest.raises(DataError, match=f"{len(wrong)} labels for (at least )?18 records"):
                pairs(data(), model, wrong, limit=5)
    with pytest.raises(DataError, match="5 labels for 18 records"):  # These are not the first five.
        pairs("val", model, Y[:5], limit=5)


def test_a_label_for_each_token(model_of):
    model, ids = model_of(([1, 4], np.int64)), np.arange(12).reshape(3, 4)
    following = np.c_[ids[:, 1:], np.full(3, -100)]
    expected = dict(zip([0, 4, 8], following.tolist(), strict=True))
    assert pairs(ids, model, following[:, None]) == pairs({"a": ids, "labels": following}, model) == expected
    assert pairs(zip(ids, following, strict=True), model) == expected


def test_calibration_ignores_any_target(model_of):
    model, x = model_of([1, 2]), np.float32([[1, -2], [3, 4]])
    ranges = jaxrt.calibrate(model, iter([(x, {"boxes": [[0, 1], [2]]}), (x * 2, ["cat", "dog"])]))
    assert (ranges.minima.ravel().tolist(), ranges.maxima.ravel().tolist()) == ([-2, 3, -4, 6], [1, 4, 2, 8])


def test_parts_on_the_command_line(model, capsys):
    class_folders()
    model.save("m.circle")
    command = ["run", "m.circle", "--data", "val", "-o", "out.h5"]
    assert main([*command, "--part", "6:", "--sample", "4", "--seed", "2"]) == 0
    with h5py.File("out.h5") as file:
        found = [file[f"value/{n}/0"][0, 0, 0, 0] for n in range(len(file["value"]))]
    assert found == list(pairs("val", model, part="6:", sample=4, seed=2))
    assert main([*command, "--part", "18:"]) == 1 and "takes none of the 18" in capsys.readouterr().err
    assert main([*command, "--part", "200"]) == main([*command, "--limit", "2", "--sample", "2"]) == 2
