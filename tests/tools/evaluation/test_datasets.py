import numpy as np
import pytest
import soundfile
from distributed import LocalCluster
from PIL import Image

from microtwin.interpreter import Interpreter
from microtwin.schema import InputError
from microtwin.tools.evaluation import evaluate
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8, LABELS, TEST_SET
from support.peers import needs_tflm, run_tflm

with np.load(TEST_SET) as arrays:
    X, Y = arrays["x"].reshape(-1, 8, 8), arrays["y"]
PIXELS = np.rint(X * 255).astype(np.uint8)
STORED = (PIXELS.astype(int) - 128).astype(np.int8).reshape(-1, 1, 8, 8, 1)
NAMES = LABELS.read_text().split()
FEW = 40


def confusion_of(scores, count):
    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (Y[:count], np.reshape(scores, (-1, 10))[:count].argmax(axis=1)), 1)
    return confusion.tolist()


@needs_tflm
def test_accuracy_equals_the_wheels_however_it_is_run():
    expected = confusion_of(run_tflm(INT8.read_bytes(), [[x] for x in STORED]).outputs, len(Y))
    settings = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        ways = ["--workers", 1], ["--workers", 2], ["--scheduler", cluster.scheduler_address]
        one, *others = (
            microtwin("eval", INT8, TEST_SET, "--against", FLOAT, "--json", *way).json
            for way in ways
        )
    assert others == [one, one]
    assert (one["confusion"], one["accuracy"]) == (expected, np.trace(expected) / 360)
    chosen = Interpreter(FLOAT).run_batch(X.reshape(STORED.shape))[0].argmax(axis=2)
    assert one["against"]["agreement"] == np.mean(
        chosen == Interpreter(INT8).run_batch(STORED)[0].argmax(axis=2)
    )


def rows(folder, arrange, head="", separator=","):
    cells = ([f"{value:.7f}" for value in x.flat] for x in X[:FEW])
    lines = (separator.join(arrange(row, y)) for row, y in zip(cells, Y, strict=False))
    text = head + "\n".join(lines)
    (folder / "data.csv").write_text(text.replace(".", ",") if separator == ";" else text)
    return folder / "data.csv"


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, content) if path.suffix == ".npy" else path.write_text(content, "utf-8")
    return path


def pictures(folder, place):
    for index, (pixels, y) in enumerate(zip(PIXELS[:FEW], Y, strict=False)):
        path = folder / "set" / place(index, y)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.fromarray(pixels).save(path)
        else:
            STORED[index].tofile(path) if path.suffix == ".bin" else np.save(path, X[index])
    saved(folder / "set" / ".DS_Store", "")
    return folder / "set"


def with_truth(folder, name, content):
    return saved(folder / "x.npy", X[:FEW]), "--truth", saved(folder / name, content)


def by_file(folder, row, head=""):
    text = head + "".join(
        row.format(i=i, y=y, name=NAMES[y]) for i, y in reversed([*enumerate(Y[:FEW])])
    )
    return pictures(folder, lambda i, y: f"{i}.png"), "--truth", saved(folder / "truth.csv", text)


ORDER = np.random.default_rng(0).permutation(FEW)
FROM_ONE = "\n".join(map(str, range(1, 11)))


def shuffled(folder, head, row="{i},{y}\n"):
    lines = (row.format(i=i, y=Y[i], n=i + 1) for i in ORDER)
    return with_truth(folder, "y.csv", head + "".join(lines))


def with_ids(folder):
    lines = (f"s{i},{','.join(map(str, X[i].flat))}\n" for i in range(FEW))
    data = saved(folder / "x.csv", f"id,{HEADER}\n{''.join(lines)}")
    return data, *shuffled(folder, "id,label\n", "s{i},{y}\n")[1:]


def splits(folder, **arrays):
    np.savez(folder / "set.npz", **arrays)
    return folder / "set.npz"


def tables(folder):
    for index in range(FEW):
        rows = (f"{t},{','.join(map(str, row))}\n" for t, row in enumerate(X[index]))
        saved(folder / str(Y[index]) / f"{index}.csv", f"time,a,b,c,d,e,f,g,h\n{''.join(rows)}")
    return [folder]


def one_hot(y):
    return [str(int(y == n)) for n in range(10)]


HEADER = ",".join(f"p{i}" for i in range(64))
DATASETS = {
    "classes in .npy": lambda f: with_truth(f, "y.npy", Y[:FEW]),
    "one-hot": lambda f: with_truth(f, "y.npy", np.eye(10)[Y[:FEW]]),
    "names in .npy": lambda f: with_truth(f, "y.npy", np.array(NAMES)[Y[:FEW]]),
    "np.savetxt": lambda f: with_truth(f, "y.txt", "".join(f"{y:.18e}\n" for y in Y[:FEW])),
    "spreadsheet": lambda f: with_truth(
        f, "y.csv", "\ufefflabel;\r\n" + "".join(f"{y};\r\n\r\n" for y in Y[:FEW])
    ),
    "titled classes": lambda f: with_truth(
        f, "y.csv", "My test set\n\nDigit\n" + "\n".join(map(str, Y[:FEW]))
    ),
    "numbered classes": lambda f: with_truth(
        f, "y.csv", ",label\n" + "".join(f"{i},{y}\n" for i, y in enumerate(Y[:FEW]))
    ),
    "classes beside remarks": lambda f: with_truth(
        f, "y.csv", "note,Label\n" + "".join(f"ok,{y:.1E}\n" for y in Y[:FEW])
    ),
    "class first": lambda f: [rows(f, lambda row, y: [str(y), *row])],
    "class last": lambda f: [rows(f, lambda row, y: [*row, str(y)], "Exported today\n", ";")],
    "class by heading": lambda f: [rows(f, lambda row, y: [*row, NAMES[y]], f"{HEADER},label\n")],
    "chosen column": lambda f: [
        rows(f, lambda row, y: [*row, str(y)], f"{HEADER},digit\n"),
        "--truth-column",
        "digit",
    ],
    "numbered subfolders": lambda f: [pictures(f, lambda i, y: f"{y}/{i}.png")],
    "named subfolders": lambda f: [
        pictures(f, lambda i, y: f"{NAMES[y].title()}/deep/{i}.bin"),
        "--values",
        "quantized",
    ],
    "arrays in subfolders": lambda f: [pictures(f, lambda i, y: f"{y}/{i}.npy")],
    "file and class": lambda f: by_file(f, "{i}.png,{y},\r\n", "Set 1\nfile,label\n"),
    "class before a numbered stem": lambda f: by_file(f, "{y},{i}\n", "label,id\n"),
    "files as pandas lists them": lambda f: by_file(f, "{i},set/{i}.png,{y}\n", ",path,digit\n"),
    "ids in another order": lambda f: shuffled(f, "id,label\n"),
    "ids from 1, last": lambda f: shuffled(f, "digit;ID\n", "{y};{n}\n"),
    "ids without a heading": lambda f: shuffled(f, ""),
    "ids on both sides": with_ids,
    "a shuffled index, sorted": lambda f: [*shuffled(f, ",label\n"), "--truth-order", "ids"],
    "the index of a split": lambda f: with_truth(
        f, "y.csv", ",label\n" + "".join(f"{3 * i},{y}\n" for i, y in zip(ORDER, Y, strict=False))
    ),
    "one-hot text": lambda f: with_truth(
        f, "y.txt", "".join(" ".join(one_hot(y)) + "\n" for y in Y[:FEW])
    ),
    "one-hot columns": lambda f: [
        rows(f, lambda row, y: row + one_hot(y)),
        *("--truth-column", "-10:-1"),
    ],
    "pandas' dummies": lambda f: with_truth(
        f, "y.csv", "".join(",".join(str(y == n) for n in range(10)) + "\n" for y in Y[:FEW])
    ),
    "JSON": lambda f: with_truth(f, "y.json", str(Y[:FEW].tolist())),
    "classes on one line": lambda f: with_truth(f, "y.txt", " ".join(map(str, Y[:FEW]))),
    "units row": lambda f: [
        rows(f, lambda row, y: [*row, str(y)], f"{HEADER},label\n{'V,' * 64}-\n")
    ],
    "heading of pandas": lambda f: [
        rows(f, lambda row, y: [*row, str(y)], ",".join(map(str, range(65))) + "\n")
    ],
    "heading that stands out": lambda f: [rows(f, lambda r, y: [*r, str(y)], f"{HEADER},digit\n")],
    "a chosen split": lambda f: [
        f"{splits(f, x_test=X[FEW:], y_test=Y[-FEW:], x_val=X[:FEW], y_val=Y[:FEW])}:x_val"
    ],
    "the test split": lambda f: [
        splits(f, train_labels=Y, train_images=X, test_images=X[:FEW], test_labels=Y[:FEW])
    ],
    "tables in subfolders": tables,
    "class and stem": lambda f: by_file(f, "{name};{i}\n"),
}


@pytest.mark.parametrize("form", DATASETS)
def test_forms(tmp_path, form):
    result = microtwin("eval", INT8, *DATASETS[form](tmp_path), "--labels", LABELS, "--json")
    assert result.status == 0, result.err
    assert result.json["confusion"] == confusion_of(Interpreter(INT8).run_batch(STORED)[0], FEW)


@pytest.mark.parametrize("first", [0, 1])
def test_labels_that_are_numbers(tmp_path, first):
    np.savez(tmp_path / "set.npz", x=X, y=Y + first)
    assert (
        evaluate(INT8, tmp_path / "set.npz", labels=saved(tmp_path / "l", FROM_ONE)).correct == 341
    )


def test_numbers_that_are_names_too_need_the_flag():
    kept, labels = (Y > 0) & (Y < 9), range(1, 11)
    expected = evaluate(INT8, X[kept], truth=Y[kept]).correct
    with pytest.raises(InputError, match="--truth-as"):
        evaluate(INT8, X[kept], truth=Y[kept], labels=labels)
    for truth, truth_as in ((Y[kept], "numbers"), (Y[kept] + 1, "names")):
        assert (
            evaluate(INT8, X[kept], truth=truth, labels=labels, truth_as=truth_as).correct
            == expected
        )
    with pytest.raises(InputError, match=r"count from 1.*--truth-as"):
        evaluate(INT8, X[kept], truth=Y[kept] + 1)


AMBIGUOUS = {
    "If they count from 1": lambda f: [rows(f, lambda r, y: [*r, str(y + 1)], f"{HEADER},digit\n")],
    "the class '10'": lambda f: [rows(f, lambda row, y: [*row, str(y + 1)])],
    "a column more than": lambda f: [rows(f, lambda row, y: [*row, str(int(y) * 100)])],
    "--truth-order": lambda f: shuffled(f, ",label\n"),
    "are out of order": lambda f: shuffled(f, "id,label\n", "{i}0,{y}\n"),
    "marks no single class": lambda f: with_truth(f, "y.npy", np.eye(11, 10)[Y[:FEW] + 1]),
    "41 rows for 40": lambda f: with_truth(f, "y.csv", "\n".join(map(str, [0, *Y[:FEW]]))),
    "42 rows for 40": lambda f: with_truth(f, "y.csv", "a.wav,3\n" * 42),
    "both as an input": lambda f: [
        rows(f, lambda row, y: [*row, str(y)], f"{HEADER},label\n"),
        *("--columns", "1:64"),
    ],
    "no single column": lambda f: with_truth(f, "y.csv", "a,b\n" + "1,2\n" * FEW),
    "which is the truth of x_val": lambda f: [splits(f, x_val=X, y_test=Y)],
    "are both for": lambda f: by_file(f, "{i}.png,{y}\n", "0.png,9\n"),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_could_mean_two_things_is_refused(tmp_path, message):
    result = microtwin("eval", INT8, *AMBIGUOUS[message](tmp_path))
    assert result.status == 2 and message in result.err


def test_unreadable_rows_are_skipped_with_their_classes(tmp_path):
    path = rows(tmp_path, lambda row, y: [*row, str(y)], f"{HEADER},label\n")
    head, first, *rest = path.read_text().splitlines()
    faulty = [first[20:], "nan" + first[9:], first[:-1]]
    path.write_text("\n".join([head, faulty[0], first, *faulty[1:], *rest]))
    assert "line 2 has 63 values" in microtwin("eval", INT8, path).err
    found = evaluate(INT8, path, skip_unreadable=True)
    assert [text.split(": ")[1][:6] for text in found.unreadable] == ["line 2", "line 4", "line 5"]
    assert found.confusion.tolist() == confusion_of(Interpreter(INT8).run_batch(STORED)[0], FEW)


def test_clips_in_alphabetical_subfolders(tmp_path):
    b = Builder()
    weights = b.constant([[1] * 160, [-1] * 160], "float32")
    b.op("FULLY_CONNECTED", [b.input((1, 160)), weights, None], [b.output((1, 2))])
    for name, level, rate in (("above", 0.5, 16_000), ("below", -0.5, 48_000)):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "a.wav", np.full((rate // 100, 2), level), rate)
    (tmp_path / "m.tflite").write_bytes(b.build())
    command = "eval", tmp_path / "m.tflite", tmp_path, "--sample-rate", 16_000
    assert "--labels alphabetical" in microtwin(*command).err
    result = microtwin(*command, "--labels", "alphabetical")
    assert "accuracy: 100.00% (2 of 2)" in result.out and "sample_rate 16000" in result.out
    assert "resampled from 48,000 to 16,000 Hz (1 of the samples)" in result.err


def test_an_unreadable_file_is_named(tmp_path):
    folder = pictures(tmp_path, lambda i, y: f"{y}/{i}.png")
    (folder / "3" / "broken.png").write_bytes(b"no picture")
    result = microtwin("eval", INT8, folder, "--workers", 2)
    assert (result.status, "broken.png" in result.err) == (2, True)
    result = microtwin("eval", INT8, folder, "--skip-unreadable", "--json")
    assert result.json["confusion"] == confusion_of(Interpreter(INT8).run_batch(STORED)[0], FEW)
    assert "broken.png" in result.json["unreadable"][0] and "broken.png" in result.err


def test_an_unusable_sample_of_an_array_is_named(tmp_path):
    x = X.copy()
    x[300, 0, 0] = np.nan
    np.savez(tmp_path / "set.npz", x=x, y=Y)
    assert "sample 300" in microtwin("eval", INT8, tmp_path / "set.npz").err
    found = evaluate(INT8, tmp_path / "set.npz", skip_unreadable=True)
    assert found.samples == 359 and "sample 300" in found.unreadable[0]


@pytest.mark.parametrize(
    ("truth", "message"),
    [(Y[:39], "40 samples need"), (Y[:FEW] + 1, "class '10'"), (Y[:FEW] / 2, r".5'")],
)
def test_classes_that_do_not_fit(tmp_path, truth, message):
    result = microtwin("eval", INT8, *with_truth(tmp_path, "y.npy", truth))
    assert (result.status, message in result.err) == (2, True)


def test_progress_reaches_the_total():
    seen = []
    evaluate(INT8, TEST_SET, progress=lambda *counts: seen.append(counts))
    assert seen == [(256, 360), (360, 360)]
