"""What release 0.1.0 promised, tested through the public names and the command line alone.

`frozen/` holds that release's programs, `.tile` files, stored schedules, names and one export. Never edit it. If a test
here fails, a user's program would fail too, so mend tilec.
"""

import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_frozen_folder(monkeypatch):
    """The programs name their files as they would in a checkout of the release."""
    monkeypatch.chdir(Path(__file__).parent / "frozen")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `python -m tilec` in this process, checks its exit status and gives what it printed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tilec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("tilec", run_name="__main__")
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.out + printed.err
        return printed.out

    return run
