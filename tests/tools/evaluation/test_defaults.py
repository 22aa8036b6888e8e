"""With default settings, eval gives the right figure or names the flag that it needs."""

import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from microtwin import MicrotwinError, evaluate
from support.builder import Builder


def passing(*shape, then=None):
    b = Builder()
    b.op(then or "RESHAPE", [b.input((1, *shape))], [b.output((1, *shape))])
    return b.build()


def classifier(classes):
    b = Builder()
    b.op("SOFTMAX", [b.input((1, classes))], [b.output((1, classes))], beta=1.0)
    return b.build()


def class_folders(root, names):
    """The model's class i is the folder names[i]."""
    for index, name in enumerate(names):
        (root / name).mkdir()
        np.save(root / name / "s.npy", np.eye(len(names))[index])
    return classifier(len(names)), root


@pytest.mark.parametrize("is_keras", [True, False])
def test_over_ten_numbered_folders_need_their_order(tmp_path, is_keras):
    given = class_folders(tmp_path, sorted(map(str, range(12)), key=str if is_keras else int))
    with pytest.raises(MicrotwinError, match=r"--labels alphabetical.*--truth-as numbers"):
        evaluate(*given)
    order = {"labels": "alphabetical"} if is_keras else {"truth_as": "numbers"}
    assert evaluate(*given, **order).accuracy == 1


@pytest.mark.parametrize("names", [list("0123456789"), [f"{n:02}" for n in range(12)]])
def test_numbered_folders_with_only_one_order_need_no_flag(tmp_path, names):
    assert evaluate(*class_folders(tmp_path, names)).accuracy == 1


def test_alphabetical_needs_every_class(tmp_path):
    class_folders(tmp_path, ["a", "b", "c"])
    (tmp_path / "b" / "s.npy").unlink()
    with pytest.raises(MicrotwinError, match="names 2 classes, but the model has 3"):
        evaluate(classifier(3), tmp_path, labels="alphabetical")


def test_no_file_of_a_folder_is_left_out_silently(tmp_path):
    given = class_folders(tmp_path, ["0", "1"])
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "1" / "t.csv").write_text("2.5,0.5\n")
    assert evaluate(*given).confusion.tolist() == [[1, 0], [1, 1]]
    (tmp_path / "1" / "u.heic").write_bytes(bytes(9))
    with pytest.raises(MicrotwinError, match=r"u.heic: is not a known kind"):
        evaluate(*given)
    assert len(evaluate(*given, skip_unreadable=True).unreadable) == 1


def test_edge_impulse_exports_carry_their_labels(tmp_path):
    (tmp_path / "testing").mkdir()
    files = []
    for name, label, row in (("a", "wave", [0, 1]), ("b", "idle", [1, 0]), ("c", "idle", [0, 1])):
        payload = {"interval_ms": 16, "sensors": [{"name": "x"}, {"name": "z"}], "values": [row]}
        (tmp_path / "testing" / f"{name}.json").write_text(json.dumps({"payload": payload}))
        files.append({"path": f"testing/{name}.json", "label": {"type": "label", "label": label}})
    (tmp_path / "info.labels").write_text(json.dumps({"version": 1, "files": files}))
    found = evaluate(classifier(2), tmp_path, labels="alphabetical")
    assert (found.class_names, found.confusion.tolist()) == (("idle", "wave"), [[1, 1], [0, 1]])


def test_a_row_that_starts_with_a_hash_counts(tmp_path):
    (tmp_path / "x.csv").write_text("note,a,b,label\nok,0.5,1,1\n#2 retry,0.5,1,0\nok,1.5,1,0\n")
    found = evaluate(classifier(2), tmp_path / "x.csv")
    assert (found.correct, found.samples) == (2, 3)


def test_a_single_score_is_cut_at_a_half_only_after_a_sigmoid():
    x, truth = np.float32([-0.4, 0.25, 0.9, -0.1]), [0, 1, 1, 0]
    with pytest.raises(MicrotwinError, match="--threshold 0 for a logit"):
        evaluate(passing(1), x, truth=truth)
    assert evaluate(passing(1), x, truth=truth, threshold=0).accuracy == 1
    assert evaluate(passing(1, then="LOGISTIC"), x, truth=truth).accuracy == 1


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_ranks_logits_by_their_softmax(classes):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, classes, 300)
    hot = np.eye(classes)[truth]
    logits = np.float32(hot + rng.normal(0, 0.5, hot.shape) + rng.normal(0, 20, (300, 1)))
    first = int(classes == 2)
    expected = roc_auc_score(hot[:, first:], softmax(logits.astype(float), axis=1)[:, first:])
    found = evaluate(passing(classes), logits, truth=truth, metrics=["auc"], score="output")
    assert found.metrics["auc"] == pytest.approx(expected, rel=1e-12) and expected > 0.9


def test_two_logits_take_no_threshold():
    with pytest.raises(MicrotwinError, match="Leave out --threshold"):
        evaluate(passing(2), np.float32([[3, 2], [-3, -2]]), truth=[0, 1], threshold=0.5)


@pytest.mark.parametrize(
    ("masks", "flag", "confusion"),
    [
        ([[0, 0, 255, 255], [0, 0, 0, 255]], "auto", [[4, 1], [0, 3]]),
        ([[0, 255, 1, 1], [0, 0, 255, 255]], "auto", [[3, 0], [0, 2]]),
        ([[0, 0, 1, 1], [0, 0, 255, 255]], "class", [[4, 0], [0, 4]]),
        ([[0, 0, 1, 1], [0, 0, 255, 255]], "void", [[4, 0], [0, 2]]),
        ([[0, 0, 1, 1], [0, 0, 255, 255]], "auto", None),
    ],
)
def test_255_means_one_thing_in_all_masks(masks, flag, confusion):
    given = passing(2, 2, then="LOGISTIC"), np.float32([[-1, -1, 1, 1]] * 2)
    settings = {"truth": np.reshape(masks, (2, 2, 2)), "metrics": ["iou"], "mask_255": flag}
    if confusion:
        assert evaluate(*given, **settings).confusion.tolist() == confusion
    else:
        with pytest.raises(MicrotwinError, match="--mask-255"):
            evaluate(*given, **settings)


def test_an_arg_max_is_seen_through_expand_dims():
    b = Builder()
    index = b.tensor((1,), "int32")
    b.op("ARG_MAX", [b.input((1, 5)), b.constant([1], "int32")], [index], output_type=2)
    b.op("EXPAND_DIMS", [index, b.constant([0], "int32")], [b.output((1, 1), "int32")])
    assert evaluate(b.build(), np.eye(5), truth=np.arange(5)).accuracy == 1


def test_several_outputs_that_suit_need_a_choice():
    b = Builder()
    x = b.input((1, 2))
    b.op("NEG", [x], [b.output((1, 2))])
    b.op("SOFTMAX", [x], [b.output((1, 2))], beta=1.0)
    with pytest.raises(MicrotwinError, match="--output-index"):
        evaluate(b.build(), np.eye(2), truth=[0, 1])
    assert evaluate(b.build(), np.eye(2), truth=[0, 1], output_index=1).accuracy == 1


def test_memory_is_linear_in_the_classes():
    truth, names = np.arange(0, 10_000, 500), [f"class {n}" for n in range(10_000)]
    x = np.float32(truth[:, None] == np.arange(10_000))
    tracemalloc.start()
    found = evaluate(classifier(10_000), x, truth=truth, labels=names, target="fallback")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.accuracy, found.metrics["f1"], found.confusion) == (1, 1, None)
    assert found.confusion_cells.tolist() == [[n, n, 1] for n in truth] and peak < 40e6


def test_a_name_after_a_table_is_not_ignored(tmp_path):
    (truth := tmp_path / "truth.csv").write_text("label,coarse\n0,1\n1,0\n")
    with pytest.raises(MicrotwinError, match="has no array 'coarse'"):
        evaluate(classifier(2), np.eye(2), truth=f"{truth}:coarse")


def test_labels_may_come_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "labels")
    threading.Thread(target=pipe.write_text, args=["no\nyes\n"], daemon=True).start()
    found = evaluate(classifier(2), np.eye(2), truth=["no", "yes"], labels=pipe)
    assert (found.class_names, found.accuracy) == (("no", "yes"), 1)
