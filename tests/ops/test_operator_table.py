import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docs" / "make_operator_table.py"


def test_the_page_lists_what_the_registry_holds():
    # In a process of its own, where no test has registered a custom operator.
    result = subprocess.run([sys.executable, SCRIPT, "--check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
