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
        *(
            header + "\n2.bin,1.bin\n4.bin,3.bin"
            for header in ("# b,a", "#b a", "# columns: B, A", "b_path,a_path")
        ),
        *(
            comment + "\n" + LIST
            for comment in ("# b comes after a", "# b only", "# made today, a, b", "# 2 inputs, 3, 4")
        ),
        ",b,a\n0,2.bin,1.bin\n1,4.bin,3.bin",
        "index;a;b\n7;1.bin;2.bin\n3;3.bin;4.bin",
        "label,b,note,a\n3,2.bin,,1.bin\n4,4.bin,seen twice,3.bin",
        "# b,a,label\n2.bin,1.bin,7\n4.bin,3.bin,8",
        "0,1.bin,2.bin\n1,3.bin,4.bin",
        "1.bin 2.bin  # the first\n3.bin 4.bin",
        *(
            comment + "\n" + CSV
            for comment in ("# Two bindings, two passes, made by export.py", "# binding pass is set")
        ),
        "# bindingId, passId, file\n0,0,1.txt\n1,0,2.txt\n0,7,3.txt\n1,7,4.txt",
        "# file binding pass\n1.txt,0,0\n2.txt,1,0\n3.txt,0,7\n4.txt,1,7",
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
        ("# b,image\n" + LIST, "line 1: .*may be a header"),
        ("# b, a, made by export.py\n" + LIST, "line 1: .*may be a header"),
        ("b,a,label\n" + LIST, "line 2: .*order is in doubt"),
        ("b,image\n" + LIST, "line 1: .*may be a header"),
        ("# b,a\na,b\n" + LIST, "line 2: .*contradicts"),
        (LIST + "# b,a\n" + LIST, "line 3: .*contradicts"),
        (",a,b\n0,1.bin,5.bin", "line 2: there is no file '5.bin'"),
        ("binding,run,file\n" + CSV, "line 1: .*may be a header"),
        ("# bindings,passes,files\n" + CSV, "line 1: .*may be a header"),
        (CSV + "# binding,pass,file\n0,8,1.txt", "line 5: .*contradicts"),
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
    for content in ("first second\n" + LIST, ",0,1\n0,1.bin,2.bin\n1,3.bin,4.bin", "sep=,\n" + CSV):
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


def test_a_name_that_means_two_files_is_refused_unless_the_format_says_which(model, read):
    np.float32([1, 1]).tofile("1.bin")
    assert read(saved(LIST), model) == EXPECTED
    np.float32([9, 9]).tofile("1.bin")
    with pytest.raises(DataError, match=r"line 1: '1\.bin' is one file in the working directory and another"):
        read(saved(LIST), model)
    with pytest.warns(jaxrt.JaxrtWarning, match="The working directory's is read"):
        assert read(saved(LIST), model, format="list")[0][0] == [[9, 9]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_character_may_straddle_two_blocks(model, read, monkeypatch, encoding):
    monkeypatch.setattr("jaxrt.io.text._BLOCK_BYTES", 1)
    content = "# \U0001f600\n" + LIST.replace("1.bin", '"my é/n 1.bin"')
    assert read(saved(content.encode(encoding)), model) == EXPECTED


def test_windows_1252_in_a_comment_or_title(model, model_of, read):
    for content in (LIST, CSV):
        assert read(saved(("# données\n" + content).encode("cp1252")), model) == EXPECTED
        with pytest.warns(jaxrt.JaxrtWarning, match=r"line 1: 'Donn\S+es' .*taken as a heading"):
            assert read(saved(("Données\n" + content).encode("cp1252")), model) == EXPECTED
    Path("t.txt").write_bytes("# é\n1 2\n".encode("cp1252"))  # as long as two raw floats
    assert read(saved("t.txt"), model_of([2])) == [[[1, 2]]]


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


def test_an_index_column_is_no_larger_batch(model_of, read):
    with pytest.raises(DataError, match="got 4 values, expected 2"):
        read(tensor_file("0,1.5\n1,2.5"), model_of([-1, 2]))


def test_a_table_of_files_and_labels(model, model_of, read):
    for content in ("filename,label\n1.bin,7\n2.bin,8", ",path\n0,1.bin\n1,2.bin"):
        assert read(saved(content), model_of([2])) == [[[1, 1]], [[2, 2]]]
