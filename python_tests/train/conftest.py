import json
import socket
import sys

import pytest

from nasc_kernels.train.cli import main

sys.modules["outdated"] = None  # Or importing ogb would ask PyPI for its newest version.


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """No test here may reach a host, and none may write into the checkout."""

    def refuse(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "the tests are offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """Run the command, which must succeed, and give its JSON."""

    def run(command):
        assert main([*command.split(), "--json", "report.json"]) == 0
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def refusal(capsys):
    """Run the command, which must fail in one line, and give that line."""

    def run(command):
        capsys.readouterr()
        assert main([*command.split(), "--quiet"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run
