"""Boxes and masks land on their objects, in each format, and however the picture was resized or turned."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from task_cases import tiny_detector

import bittrue
from bittrue import InputError
from bittrue._data.labels.annotations import read_annotations
from bittrue._data.labels.class_names import read_class_names
from bittrue._data.samples.preprocessing import Preprocessing

# In a picture of 64x32. The tiny detector finds the first exactly, and the second at an IoU of 0.72: its mAP is 0.75.
BOXES = np.array([[4, 0, 30, 16], [32, 8, 32 + 28 * 0.72, 30]])


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 32, 64, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{at}.png")
    return folder


def mean_precision(photos, labels):
    options = {"labels": labels, "letterbox": 114, "divisor": 255, "effort": "fast"}
    return bittrue.quantize(tiny_detector(), photos, eval=photos, **options).summary.outputs["y"].score.float_value


def labels_of(path, picture, classes=None):
    return read_annotations(path, [picture], Preprocessing(), classes)[0]


def write_coco(path, boxes=BOXES, size=(64, 32), ids=(0, 1), image_ids=(0, 1), categories=(1, 2)):
    content = {
        "images": [
            {"id": one, "file_name": f"{at}.png", "width": size[0], "height": size[1]} for at, one in enumerate(ids)
        ],
        "categories": [{"id": one, "name": ("pets", "dog", "cat")[one]} for one in categories],
        "annotations": [
            {"image_id": one, "category_id": at + 1, "bbox": [*box[:2], *(box[2:] - box[:2])]}
            for one in image_ids
            for at, box in enumerate(np.array(boxes, float))
        ],
    }
    path.write_text(json.dumps(content))
    return path


def write_voc(path, boxes=BOXES, size=(64, 32)):
    objects = "".join(
        f"<object><name>{name}</name><part><name>ear</name></part><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in zip(("dog", "cat"), boxes, strict=False)
    )
    path.write_text(
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"
    )
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"boxes": BOXES * [10, 15, 10, 15], "size": (640, 480)},
        {"size": (0, 0)},
        {"image_ids": ("0", "001")},
        {"ids": ("a", "b"), "image_ids": ("a", "b")},
        {"categories": (0, 1, 2)},
    ],
)
def test_coco_files_beside_the_pictures(options, photos):
    (photos / "README.json").write_text("{}")
    write_coco(photos / "_annotations.coco.json", **options)
    assert mean_precision(photos, photos) == pytest.approx(0.75)


def test_coco_ids_that_match_nothing_are_refused(photos):
    with pytest.raises(InputError, match="no image_id, such as 'a'"):
        labels_of(write_coco(photos / "a.json", image_ids="ab"), photos / "0.png")


def test_voc_names_are_numbered_as_the_model_has_them(photos):
    for at in range(2):
        write_voc(photos / f"{at}.xml", BOXES * 2, (128, 64))
    assert mean_precision(photos, photos) == pytest.approx(0.75)


@pytest.mark.parametrize(("write", "name"), [(write_voc, "0.xml"), (write_coco, "a.json")])
def test_names_follow_the_classes(write, name, photos):
    assert labels_of(write(photos / name), photos / "0.png", {"Cat": 0, "ant": 1, "dog": 2}).classes.tolist() == [2, 0]


def test_voc_files_that_cannot_be_used(photos):
    with pytest.raises(InputError, match=r"'dog' in .*0\.xml is not among the classes"):
        labels_of(write_voc(photos / "0.xml"), photos / "0.png", {"cat": 0})
    (photos / "0.xml").write_text("<annotation><object><name>dog</name></object></annotation>")
    with pytest.raises(InputError, match="has no bndbox"):
        labels_of(photos, photos / "0.png")


@pytest.mark.parametrize(
    "line",
    [
        "3 0.5 0.5 0.5 0.25 0.87",
        "3 0.25 0.375 0.75 0.375 0.75 0.625 0.25 0.625",
        "3 0.25 0.5 0.5 0.375 0.75 0.5 0.6 0.625 0.4 0.625",
        "3 0.25 0.625 0.5 0.375 0.75 0.625 0.87",
        "3 0.5 0.5 0.5 0.25 0.3 0.4 2 0 0 0",
        "3 0.5 0.5 0.5 0.25 0.3 0.4 0.7 0.6",
        "3 0.5 0.5 0.5 0.25 0.3 0.4 0.93 0.7 0.6 0.41 0.87",
    ],
)
def test_yolo_lines_with_a_score_a_polygon_or_keypoints(line, photos):
    (photos / "0.txt").write_text(f"{line}\n\n")
    labels = labels_of(photos, photos / "0.png")
    assert (labels.corners.tolist(), labels.classes.tolist()) == ([[16, 12, 48, 20]], [3])


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_are_turned_with_their_picture(orientation, suffix, tmp_path):
    stored = np.zeros((6, 10), np.uint8)
    stored[1:3, 2:5] = 1
    Image.fromarray(stored).save(tagged_file := tmp_path / "tagged.png", exif=tagged(orientation))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tagged_file)))
    Image.fromarray(stored).save(picture := tmp_path / f"0.{suffix}", exif=tagged(orientation))
    (masks := tmp_path / "masks").mkdir()
    for mask, tag in [(stored, orientation), (stored, 1), *([(upright, 1)] if orientation > 4 else [])]:
        Image.fromarray(mask).save(masks / "0.png", exif=tagged(tag))
        assert np.array_equal(labels_of(masks, picture).read(*upright.shape), upright)
    box = Image.fromarray(upright).getbbox()
    for drawn, size in [(box, upright.shape[::-1]), *([((2, 1, 5, 3), (10, 6))] if orientation > 4 else [])]:
        assert labels_of(write_coco(tmp_path / "a.json", [drawn], size), picture).corners[0] == pytest.approx(box)


def test_labels_that_lie_across_their_picture_are_refused(photos, tmp_path):
    with pytest.raises(InputError, match="has been turned since"):
        labels_of(write_coco(tmp_path / "a.json", [(0, 40, 9, 60)], (32, 64)), photos / "0.png")
    (masks := tmp_path / "masks").mkdir()
    Image.new("L", (32, 64)).save(masks / "0.png")
    with pytest.raises(InputError, match="Turn the mask"):
        labels_of(masks, photos / "0.png")


def test_a_stretched_mask_covers_its_picture_in_a_letterbox(photos, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    (masks / "0.pgm").write_bytes(b"P5 2 2 3\n\1\1\3\3")
    label = read_annotations(masks, [photos / "0.png"], Preprocessing(letterbox=0))[0]
    assert label.read(4, 4)[:, 0].tolist() == [-1, 1, 3, -1]


def test_each_page_has_its_own_mask(tmp_path):
    (masks := tmp_path / "masks").mkdir()
    for folder in (tmp_path, masks):
        Image.new("L", (1, 1), 4).save(folder / "a.tif", save_all=True, append_images=[Image.new("L", (1, 1), 7)])
    labels = read_annotations(masks, [tmp_path / "a.tif"] * 2, Preprocessing())
    assert [label.read(1, 1).item() for label in labels] == [4, 7]


@pytest.mark.parametrize("names", ["[no, 'a: b', 7]", "\n  1: 'a: b'\n  0: no\n  2: 7", "\n- no\n- 'a: b'  # c\n- 7"])
def test_class_names_from_a_data_set_in_yaml(names, tmp_path):
    (path := tmp_path / "data.yaml").write_text(f"path: ../d\nnc: 3\nnames: {names}\n")
    assert read_class_names(path) == ["no", "a: b", "7"]
    path.write_text("path: ../d\n")
    with pytest.raises(InputError, match=r"data\.yaml with names"):
        read_class_names(path)
