"""Labels as people save them."""

import pytest

from jaxrt import DataError
from jaxrt.data.labels import read_labels


@pytest.fixture
def labels_in(tmp_path):
    def read(text):
        (tmp_path / "labels").write_bytes(text.encode("cp1252"))
        return read_labels(tmp_path / "labels").tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "label\n3\n0\n12",
        "Catégories 2024\n\nclass\n3\n0\n12",
        "# été\n3\n0  # a cat\n# more\n12",
        '"3"\n"0"\n"12"',
        "3,\r\n0,\r\n12,\r\n,\r\n",
        "\n3\n\n0\n12",
        ",0\n0,3\n1,0\n2,12",
        ",label\n7,3\n1,0\n4,12",
        "id;label\n1;3\n2;0\n3;12",
        "label,id,note\n3,0,\n0,1,seen twice\n12,2,",
        "# file,label\n1.png,3\n2.png,0\n10.png,12",
        "# index of class\n3\n0\n12",
        "0,3\n1,0\n2,12",
        "[3, 0, 12]",
        "id,label\n,-\n0,3\n1,0\n2,12\nTotal,15",
        '```csv\nlabel,note\n3,"seen\ntwice"\n0,\n12,\n```',
    ],
    ids=ascii,
)
def test_saved_another_way(labels_in, text):
    assert labels_in(text) == [3, 0, 12]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("cat\ndog", 2),
        ("nan\n1", 1),
        ("3\n#N/A\n1", 2),
        ("1_0\n2", 1),
        ("0,0\n1,0\n2,0", 1),
        ("3\n1.000", 2),
        ("3,5\n1,2", 1),
        ("0,3\nTotal,7\n1,4", 1),
    ],
)
def test_what_could_mean_two_things_is_refused(labels_in, text, line):
    with pytest.raises(DataError, match=f"on line {line}"):
        labels_in(text)


@pytest.mark.parametrize("text", ["id,label\n2,3\n0,1\n1,1", "file,label\nb.png,3\na.png,1"])
def test_rows_that_may_not_be_in_the_records_order_are_refused(labels_in, text):
    with pytest.raises(DataError, match="not in ascending order"):
        labels_in(text)


def test_an_index_is_not_taken_for_missing_labels(labels_in):
    with pytest.raises(DataError, match="numbers the rows"):
        labels_in("id,label\n0,\n1,")
