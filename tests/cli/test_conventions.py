import click
import pytest

from jaxrt import DataError
from jaxrt.cli.one.conventions import VERBOSE, Flag, stand_in

FLAGS = [
    VERBOSE,
    Flag("--input_model", "A model.", required=True),
    Flag("--TF-style", "A number.", type=float, default=1.0),
    Flag("--pair", "Two words.", values=2, repeatable=True),
    Flag("target", "A file."),
]


def run(line, **settings):
    """The exit status, and what the tool was given."""
    given = {}

    @stand_in("tool", FLAGS, **settings)
    def command(**options):
        """Does things."""
        given.update(options)
        if options["target"] == "bad":
            raise DataError("it is bad")

    return click.Group(commands=[command]).main(["tool", *line.split()], standalone_mode=False) or 0, given


def test_flags_mix_with_positionals_and_the_last_value_wins():
    assert run("--TF-style 2 --pair a -V --out=x --input_model --help --TF-style -3 --pair c d") == (
        0,
        {
            "verbose": False,
            "input_model": "--help",
            "tf_style": -3.0,
            "pair": [("a", "-V"), ("c", "d")],
            "target": "--out=x",
        },
    )
    assert run("t -V --input_model m")[1] == {
        "verbose": True,
        "input_model": "m",
        "tf_style": 1.0,
        "pair": [],
        "target": "t",
    }


@pytest.mark.parametrize(
    ("line", "start", "hint"),
    [
        ("t", "You must have missed some argument.", "Missing: --input_model"),
        ("t --input_model", "You must have missed some argument.", "--input_model takes 1 value"),
        ("--input=m t", "You've given more positional argument than necessary.", "'--input=m'"),
        ("t --input_model m --help", "You've given more positional", "'--help'"),
        ("t --input_model m --TF-style 0,5", "--TF-style takes float", "'0,5'"),
    ],
)
def test_usage_errors(capsys, line, start, hint):
    assert run(line) == (255, {})
    out, err = capsys.readouterr()
    assert out.startswith(f"Invalid argument. {start}") and hint in out and "Usage: tool" in out and not err
    assert run(line, usage_status=1, usage_to_stderr=True) == (1, {})
    out, err = capsys.readouterr()
    assert out.startswith("Usage: tool") and hint in err


def test_help_version_and_failure(capsys):
    assert run("-h t") == run("--version") == (0, {})
    out = capsys.readouterr().out
    assert "Does things." in out and "--pair VALUE VALUE" in out and "\ntool version " in out
    assert run("bad --input_model m")[0] == 255
    assert capsys.readouterr() == ("", "ERROR: it is bad\n")
