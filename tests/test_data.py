"""Data files as people have them."""

import csv
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import secateur
import timm
import tokenizers
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from secateur.tools.cli import main
from secateur.tools.data.reading import read_data
from secateur.tools.data.request import Request
from secateur.tools.data.tables import read_table
from secateur.tools.models import Loaded
from support import Positional, export, halve, mlp
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

PIXELS = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
TEXTS = ['she said "no", twice', "café; naïve\tor not", "two\nlines", "plain"]
LABELS = ["1", "0", "1", "0"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()


def images(shape=(1, 3, 16, 16), dtype=np.float32, name="", **options):
    request = Request(Loaded(None, np.zeros(shape, dtype), name=name), {}, **options)
    return list(read_data(Path("images"), request, 100)), request


def _rotated(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


GREY = PIXELS[..., 0]
FORMS = {
    "A.PNG": (lambda path: Image.fromarray(PIXELS).save(path), PIXELS),
    "alpha.png": (lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path), PIXELS),
    "rotated.png": (_rotated, PIXELS),
    "clear.png": (lambda path: Image.new("RGBA", (16, 16)).save(path), PIXELS | 255),
    "float.tif": (lambda path: Image.fromarray(GREY / np.float32(255)).save(path), GREY[..., None]),
    "grey.tif": (lambda path: Image.fromarray(GREY).save(path), GREY[..., None]),
    "deep.png": (
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
        GREY[..., None],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_images_of_any_kind_among_stray_files(name):
    write, pixels = FORMS[name]
    write(Path("images", name))
    for stray in ("Thumbs.db", ".DS_Store", "._A.PNG", "labels.txt"):
        Path("images", stray).write_text("x")
    ((batch,),), _ = images(mean=[0.5], std=[0.25, 0.5, 1])
    expected = (pixels / 255 - 0.5) / [0.25, 0.5, 1]
    np.testing.assert_allclose(batch[0], expected.transpose(2, 0, 1), atol=1e-6)


def test_the_model_decides_layout_channels_and_type():
    Image.fromarray(PIXELS).save("images/a.png")
    np.testing.assert_array_equal(images((1, 16, 16, 3), np.uint8)[0][0][0][0], PIXELS)
    assert images((1, 1, 8, 12), mean=[0])[0][0][0].shape == (1, 1, 8, 12)


def test_preprocessing_comes_from_timm_or_a_hugging_face_config():
    (image := Image.fromarray(PIXELS).resize((300, 260))).save("images/a.png")
    config = timm.data.resolve_model_data_config(timm.create_model("test_resnet"))
    ((batch,),), _ = images((1, *config["input_size"]), name="timm:test_resnet")
    np.testing.assert_array_equal(batch[0], timm.data.create_transform(**config)(image))
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8}, image_mean=[0.1] * 3)
    processor.save_pretrained("saved")
    ((batch,),), _ = images(processor="hf:saved")
    np.testing.assert_array_equal(batch, processor(image, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize(
    ("names", "expected"), [("dog cat emu", [1, 0]), ("10 9 logs", [10, 9]), ("b a @eaDir", [1, 0])]
)
def test_subfolders_are_classes(names, expected):
    for shade, name in enumerate(names.split()):
        Path("images", name).mkdir()
        if shade < 2:
            Image.new("RGB", (4, 4), (shade,) * 3).save(f"images/{name}/a.png")
    batches, _ = images(dtype=np.uint8)
    assert {int(x.max()): int(label) for x, label in batches} == dict(enumerate(expected))


def test_images_that_cannot_be_used_name_the_cause():
    with pytest.raises(secateur.InputError, match="holds no images"):
        images(mean=[0])
    Path("images/broken.jpg").write_bytes(b"\xff\xd8 cut short")
    with pytest.raises(secateur.InputError, match="--processor"):
        images()
    with pytest.raises(secateur.InputError, match=r"broken\.jpg"):
        images(mean=[0])


def written(mark, header=("text", "label"), before="", after=""):
    out = io.StringIO()
    csv.writer(out, delimiter=mark).writerows([header, *zip(TEXTS, LABELS, strict=True)])
    return before + out.getvalue() + after


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", written(","), "utf-8"),
        ("a.CSV", written(";", ("Text ", "LABEL")), "utf-8-sig"),
        ("a.csv", written(";", before="sep=;\r\n", after=";\r\n;\r\n"), "utf-8"),
        ("a.csv", written(",", before="Review,\r\n\r\n"), "utf-8"),
        ("a.tsv", written("\t"), "utf-16"),
        (
            "a.jsonl",
            "\r\n\r\n".join(
                json.dumps({"text": t, "label": int(n)}) for t, n in zip(TEXTS, LABELS, strict=True)
            ),
            "utf-8-sig",
        ),
    ],
)
def test_tables_as_spreadsheets_save_them(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    assert read_table(Path(name), (), None) == ([(own,) for own in TEXTS], LABELS)


def test_quotation_marks_in_an_unquoted_tsv_are_text():
    Path("a.tsv").write_text('sentence1\tsentence2\n"Go," he said\t"open\nb\tc\n')
    assert read_table(Path("a.tsv"), (), None) == ([('"Go," he said', '"open'), ("b", "c")], None)


@pytest.mark.parametrize(
    ("name", "raw", "message"),
    [
        ("a.csv", written(",").encode("cp1252"), "not UTF-8"),
        ("a.csv", b"id,body\n1,x\n", "--text-column; it has 'id', 'body'"),
        ("a.csv", b"text,label\na, b,1\n", "line 2"),
        ("a.csv", b"text,label\na,1\nb,\n", "'b' has no label"),
        ("a.csv", b"text,label\n", "no samples"),
        ("a.csv", b'text,label\n"open,1\nb,0\n', "line 3"),
        ("a.txt", b"\n \n", "no samples"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
    ],
)
def test_tables_that_cannot_be_read_name_the_cause(name, raw, message):
    Path(name).write_bytes(raw)
    with pytest.raises(secateur.InputError, match=message):
        read_table(Path(name), (), None)


def test_labels_are_numbers_however_they_are_spelled():
    assert Request(Loaded(None), {}).numbered(["10", "1.0", "1E+00", "02"]) == [10, 1, 1, 2]
    with pytest.raises(secateur.InputError, match="but for 'nan'"):
        Request(Loaded(None), {}).numbered(["1", "0", "nan"])


def saved_tokenizer(**special):
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", "good", "bad", "film"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained("model")


def test_a_language_models_text_runs_on_in_windows():
    saved_tokenizer(eos_token="<pad>")
    Path("a.txt").write_text("good film\n\nbad film\nbad\ngood good\n")
    request = Request(Loaded(None, {"input_ids": np.ones((1, 3), int)}), {}, tokenizer="model")
    assert sorted(read_data(Path("a.txt"), request, 9)["input_ids"].tolist()) == [
        [2, 4, 3],
        [4, 3, 2],
    ]


@pytest.mark.parametrize("model", ["hf:model", "model/a.onnx"])
def test_a_table_of_texts_compiles_with_the_models_own_tokenizer(model):
    saved_tokenizer(pad_token="<pad>")
    config = transformers.DistilBertConfig(
        vocab_size=5, dim=32, n_layers=1, n_heads=2, hidden_dim=64
    )
    (module := transformers.DistilBertForSequenceClassification(config).eval()).save_pretrained(
        "model"
    )
    names, ones = ["input_ids", "attention_mask"], torch.ones(1, 8).long()
    torch.onnx.export(
        Positional(module, names),
        (ones, ones.clone()),
        "model/a.onnx",
        input_names=names,
        verbose=False,
    )
    Path("a.csv").write_text("text,label\n" + "good film,1\nbad,0\n" * 8)
    line = f"compile {model} -o out.onnx --ratio 0.5 --data a.csv --input-shape 1,8 --json"
    report = json.loads(CliRunner().invoke(main, line.split(), catch_exceptions=False).stdout)
    assert (
        report["input_shapes"] == {name: [1, 8] for name in names}
        and report["quality"]["samples"] == 2
    )


def test_a_folder_of_images_compiles_under_a_gate_on_a_named_class():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)
    )
    model[0].weight.data.abs_()
    model[0].bias.data.zero_()
    model[3].weight.data, model[3].bias.data = (
        torch.tensor([[-1.0], [1]]).repeat(1, 32),
        torch.zeros(2),
    )
    onnx.save(export(model.eval(), (torch.ones(1, 3, 4, 4),)), "m.onnx")
    for index in range(110):
        (home := Path("images", ["dark", "light"][index % 2])).mkdir(exist_ok=True)
        Image.new("RGB", (9, 7), (index // 2 + 200 * (index % 2),) * 3).save(home / f"{index}.JPG")
    line = "compile m.onnx -o a.onnx --ratio 0.5 --data images --mean 0.5 --json"
    line += " --min-recall light=0.8"
    report = json.loads(CliRunner().invoke(main, line.split(), catch_exceptions=False).stdout)
    assert report["acceptance"]["limits"] == "recall[1] >= 0.8"
    assert report["acceptance"]["test"]["accuracy"]["value"] == 1
    assert len(list(Path("a.candidates").glob("*/manifest.json"))) == 1


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_archive_is_sampled_with_its_rows_together_and_not_held(save):
    x = np.arange(4000.0)[:, None].repeat(2000, 1)
    save("a.npz", x=x, labels=np.arange(4000), names=np.array([None] * 4000))
    tracemalloc.start()
    read = read_data(Path("a.npz"), Request(Loaded(None), {}), 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (read["x"][:, -1] == read["labels"]).all() and len(set(read["labels"])) == 50
    assert read["labels"].max() > 2000 and peak < x.nbytes / 2


def test_any_loader_streams_into_a_fixed_batch_of_one():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield {"x0": torch.randn(6), "label": 1}

    source = export(mlp(6, 32, 3), (torch.ones(1, 6),))
    pairs = TensorDataset(torch.randn(80, 6), torch.zeros(80).long())
    for loader, held_back in (
        (DataLoader(Endless(), 50), 96),
        (DataLoader(pairs, 7), 10),
        (pairs, 10),
    ):
        assert halve(source, data=loader).report.quality.samples == held_back


@pytest.mark.parametrize("front_end", ["torch", "onnx"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((9, 3, 4, 4), np.uint8), "is uint8; the model takes float32"),
        (np.zeros((9, 4, 4, 3), np.float32), r"\(1, 4, 4, 3\)|\[1, 4, 4, 3\]"),
        (np.zeros((9, 48), np.float32), r"expected \(samples, 3, 4, 4\)"),
        (np.full((9, 3, 4, 4), np.nan), "NaN"),
        ({"pixels": np.zeros((9, 3, 4, 4))}, "it has 'pixels'"),
        (np.zeros((0, 3, 4, 4)), "no samples"),
        ([], "no samples"),
    ],
)
def test_wrong_data_gets_one_line_that_says_what_was_expected(data, message, front_end):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1)), torch.ones(1, 3, 4, 4)
    with pytest.raises(secateur.InputError, match=message) as error:
        halve(model if front_end == "torch" else export(model, (x,)), x, data=data)
    assert "\n" not in str(error.value)
