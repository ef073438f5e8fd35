"""Fixtures shared by the command-line tests."""

import io
import sys

import pytest

from itnet.cli import main


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            exit_code = main([*map(str, arguments)])
        except SystemExit as exit_error:
            exit_code = exit_error.code
        output = capsys.readouterr()
        assert exit_code == code, output.err
        return output

    return run_cli
