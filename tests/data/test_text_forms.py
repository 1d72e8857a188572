"""List files, Arm NN's CSV and text tensors, as people save them."""

from pathlib import Path

import numpy as np
import pytest

import jaxrt
from jaxrt import DataError

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
EXPECTED = [[[[1, 1]], [[2, 2]]], [[[3, 3]], [[4, 4]]]]


@pytest.fixture
def model(model_of):
    Path("set/my é").mkdir(parents=True)
    for n in range(1, 5):
        for stem in (f"set/{n}", f"set/my é/n {n}"):
            np.float32([n, n]).tofile(f"{stem}.bin")
            Path(f"{stem}.txt").write_text(f"{n} {n}")
    return model_of([1, 2], [1, 2])


def saved(content):
    Path("set/index").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "set/index"


LIST = "1.bin 2.bin\n3.bin 4.bin\n"
CSV = "0,0,1.txt\n0,1,2.txt\n7,0,3.txt\n7,1,4.txt\n"


@pytest.mark.parametrize(
    "content",
    [
        *(text.encode(code) for text in (LIST, CSV) for code in ("utf-8-sig", "utf-16")),
        ("\ufeff" + LIST).encode("utf-16-be"),
        *(text.replace("\n", end) for text in (LIST, CSV) for end in ("\r\n", "\r", " \n\n", ",,\n,,\n")),
        *(LIST.replace(" ", separator) for separator in ("  ", "\t", ";", ", ")),
        *(CSV.replace(",", separator) for separator in (", ", ";", "\t", ",,")),
        "set/1.bin set\\2.bin\n# two more\n.\\3.bin 4.bin",
        '"my é/n 1.bin" 2.bin\nmy é/n 3.bin my e\u0301/n 4.bin',
        "my é\\n 1.bin;2.bin\n3.bin;4.bin",
        "b,a\n2.bin,1.bin\n4.bin,3.bin",
        "1.txt 2.bin\n3.bin 4.txt",
        "Pass ID,Binding ID,Path\n" + CSV,
        ",file,binding,pass\n0,1.txt,0,0\n1,2.txt,1,0\n2,3.txt,0,1\n3,4.txt,1,1",
        '10,1,4.txt\n"9","1.0","my é\\n 2.txt"\n1E+01,0,3.txt\n9,0,my é/n 1.txt',
        "-1,0,3.txt\n-1,1,4.txt\n5,0,1.txt\n5,1,2.txt",
    ],
    ids=ascii,
)
def test_saved_another_way(model, read, content):
    assert read(saved(content), model) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LIST + "1.bin 5.bin", "line 3: there is no file '5.bin' in the working directory or in 'set'"),
        ("8.bin 9.bin\n" + LIST, "line 1: there is no file '8.bin'"),
        (LIST + "#N/A", "line 3: there is no file '#N/A'"),
        ("my é/n 1.bin;2.bin".encode("cp1252"), "line 1: .*save it as UTF-8"),
        (LIST.encode("utf-16-be"), "save it as UTF-8"),
        ("C:\\data\\1.bin 2.bin", "Windows path"),
        ("1.bin 2.bin 3.bin", "line 1: it names 3 files, but the model takes 2"),
        ("\n1.bin", "line 2: 'set/1.bin': it has 8 bytes, but all inputs in one file need 16"),
        ("0,0,\n0,1,", "line 1: it has 2 field"),
        (CSV + "8,0,1.txt", "line 5: pass 8 has no row for input 'b'"),
        (CSV + "7,0,1.txt", "line 5: pass 7 already feeds input 'a'.*on line 3"),
        (CSV + "1.5,0,1.txt", "line 5: the pass id is '1.5'"),
        (CSV + "#REF!,0,1.txt", "line 5: the pass id is '#REF!'"),
        ("O,o,1.txt\n" + CSV, "line 1: the pass id is 'O'"),
        (CSV + "8,0,1.txt,2.txt", "line 5: it has 4 field"),
        (CSV.replace("4.txt", "5.txt"), "line 4: there is no file '5.txt'"),
        (CSV.replace("4.txt", "4.bin"), "pass 7: 'set/4.bin': it is binary"),
        (CSV.replace(",1,", ",9,"), "line 2: binding id 9 .*--bind 9=NAME"),
    ],
)
def test_faults_name_their_line(model, read, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(content), model)


def test_an_unknown_heading_is_left_out_aloud(model, read):
    for content in ("first second\n" + LIST, "sep=,\n" + CSV):
        with pytest.warns(jaxrt.JaxrtWarning, match="line 1: .*taken as a heading"):
            assert read(saved(content), model) == EXPECTED
    Path("set/1.txt").write_text("x0,x1\n1,1")
    with pytest.warns(jaxrt.JaxrtWarning, match="txt', line 1: 'x0,x1' is taken as a heading"):
        assert read(saved(CSV), model) == EXPECTED


def test_binding_ids(model, model_of, read):
    assert read(saved(CSV.replace(",0,", ",9,")), model, bind={9: "a"}) == EXPECTED
    assert read(saved(CSV), model, bind={0: "b", "1": 0}) == [record[::-1] for record in EXPECTED]
    assert read(saved("0,-42,1.txt"), model_of([1, 2])) == [[[[1, 1]]]]
    with pytest.raises(DataError, match="binding id 1 is not the position of a free input"):
        read(saved(CSV), model, bind={0: "b"})
    with pytest.raises(DataError, match="--bind names input 'z'"):
        read(saved(CSV), model, bind={0: "z"})


def test_the_working_directory_comes_first_and_a_second_match_is_told(model, read):
    np.float32([9, 9]).tofile("1.bin")
    with pytest.warns(jaxrt.JaxrtWarning, match="'1.bin', which is both"):
        assert read(saved(LIST), model)[0][0] == [[9, 9]]


def tensor_file(content):
    Path("t.raw").write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("t.csv").write_text("0,0,t.raw")
    return "t.csv"


@pytest.mark.parametrize(
    "content",
    [
        " 1.5  -2 \n300 0.25 \n",
        "1.5,-2,300,0.25",
        "1.5, -2,\r\n3e2, .25,\r\n".encode("utf-16"),
        '"1.5";"\u22122"\n"300"\t0x1p-2',
        "# shape 2x2\n[[1.5, -2], [300, 0.25]]",
    ],
    ids=ascii,
)
def test_text_tensors(model_of, read, content):
    assert read(tensor_file(content), model_of([1, 2, 2])) == [[[[[1.5, -2], [300, 0.25]]]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2 3", r"'t.raw': input 'a' float32\[1, 4\] got 3 values, expected 4"),
        ("1 2 3 4 5", "got 5 values, expected 4"),
        ("1 2\n3 x", "line 2: value 2, 'x', is not a number"),
        ("1 2 3 1_0", "'1_0', is not a number"),
        ("n/a\n1\n2\n3\n4", "line 1: value 1, 'n/a'"),
        ("1,,2,3,4", "a value is missing"),
        ("1,5 2,5", "'1,5' seems to have a decimal comma"),
        ("1,5;2,5", "decimal comma"),
        ('"1,5","2,5"', "decimal comma"),
        ('"1,234.5",2,3', "thousands separator"),
        ("1,5\n2,5\n3\n4,5", "decimal comma"),
    ],
)
def test_text_is_never_guessed_at(model_of, read, content, message):
    with pytest.raises(DataError, match=message):
        read(tensor_file(content), model_of([1, 4]))


def test_text_keeps_large_integers_and_tells_a_length(model_of, read):
    assert read(tensor_file(f"{2**60 + 1} -3 5"), model_of(([1, -1], np.int64))) == [[[[2**60 + 1, -3, 5]]]]
    assert read(tensor_file("1 -3"), model_of(([2], np.int8, 0.5, 0))) == [[[2, -6]]]


def test_text_of_just_the_raw_size_is_still_text(model_of, read):
    tensor_file("0.5 1.5\n")
    Path("list").write_text("t.raw")
    assert read("list", model_of([2])) == [[[0.5, 1.5]]]
