import pytest

from isp2npu import InputError
from isp2npu.data.class_labels import read_class_labels
from isp2npu.data.samples import Samples

NAMED_SAMPLES = Samples(
    ["set/cats/a 1.JPG", "set/dogs/b.png", "set/dogs/c.png"], dict, are_images=True
)
IMAGES = ["set/0.png", "set/1.png", "set/2.png"]
ARRAYS = ["x#0.npy", "x#1.npy", "x#2.npy"]
IN_MEMORY = ["0", "1", "2"]


def parse_labels(directory, text, sample_names):
    (directory / "labels.csv").write_text(text, encoding="utf-8")
    return read_class_labels(directory / "labels.csv", Samples(sample_names, dict), 300).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "a 1.JPG 0\nb.png 2\nc.png 1\n",
        '\ufefffile;label\r\n"c.png";1\r\n;\r\ncats\\a 1.jpg;0\r\nb;2.0\r\n',
        "name,label\ndogs/b.png, 2\nset/dogs/c.png,1,\na 1.JPG\t0",
        "0\n2\n1\n",
        "My labels\nrow,class,file,note\n1,0,a 1.JPG,x\n2,2,b.png,\n3,1e0,c.png,y",
    ],
)
def test_delimiters_titles_and_path_forms_are_accepted(tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text.encode())
    assert read_class_labels(tmp_path / "l.csv", NAMED_SAMPLES, 3).tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("text", "sample_names"),
    [
        (",file,label\n0,0.png,207\n1,1.png,2\n2,2.png,9", IMAGES),
        ("\tfile\tbreed\n7\t2.png\t9\n3\t0.png\t207\n5\t1.png\t2", IMAGES),
        ("0,0.png,207\n1,1.png,2\n2,2.png,9", IMAGES),
        ("file,width,class_name,true_label\n0.png,8,a,207\n1.png,8,b,2\n2.png,8,c,9", IMAGES),
        ("id,label\n2,9\n0,207\n1,2\n3,4", IMAGES),
        ("207\n2\n9", IMAGES),
        ("1,207\n2,2\n3,9", ARRAYS),
        ("1 207\n2 2\n3 9", IN_MEMORY),
        (",label\n0,207\n1,2\n2,9", IN_MEMORY),
        ("label,id\n207,1\n2,2\n9,3", ARRAYS),
        ("label;\n207;\n2;\n9;", ARRAYS),
    ],
)
def test_class_labels_are_read(tmp_path, text, sample_names):
    assert parse_labels(tmp_path, text, sample_names) == [207, 2, 9]


@pytest.mark.parametrize(
    ("text", "sample_names", "message"),
    [
        (",file,label\n0,0.png,pug\n1,1.png,cat", IMAGES, "line 2.*class number in column 3"),
        (",file,breed\n5,0.png,pug\n3,1.png,cat", IMAGES, "line 2.*column of class numbers"),
        ("0,0.png,pug\n1,1.png,cat", IMAGES, "line 1.*column of class numbers"),
        ("1,207\n2,2\n3,9", IMAGES, "line 3.*row ids"),
        ("5\n1,207\n9", IN_MEMORY, "line 2.*thousands"),
        ("5\n1 207\n9", IMAGES, "line 2.*thousands"),
        ("1,207\n1,002\n2,009", ARRAYS, "line 1.*thousands"),
        ("id,label\n1,\n2,\n3,", ARRAYS, "line 1.*an index"),
        ("0.png 5\n1.png 1,207\n2.png 9", IMAGES, "line 2"),
        ("0.png 5\n1.png 1 207\n2.png 9", IMAGES, "line 2"),
    ],
)
def test_ambiguous_class_labels_are_refused(tmp_path, text, sample_names, message):
    with pytest.raises(InputError, match=message):
        parse_labels(tmp_path, text, sample_names)
