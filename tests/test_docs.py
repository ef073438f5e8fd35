"""The manual's examples run, page by page; the tutorials' claims hold; and relative links resolve.

With ITNET_UPDATE_IMAGES=1, the tutorials' plots are copied to docs/images.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from itnet.cli import main

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
GUIDES = [page for page in PAGES if "\n```python\n" in page.read_text("utf-8") and page.parent.name != "tutorials"]


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Return a function that runs a page's code blocks in the given languages, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def run_command(line):
        command, _, input_path = line.partition(" < ")
        program, *arguments = shlex.split(command)
        with open(input_path or os.devnull, encoding="utf-8") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert (program, main(arguments)) == ("itnet", 0)

    def run_page(page, languages="python|sh"):
        namespace = {"__name__": "__main__"}
        for language, code in re.findall(rf"^```({languages})\n(.*?)\n^```", page.read_text("utf-8"), re.M | re.S):
            if language == "sh":
                run_command(code)
            else:
                exec(compile(code, page.name, "exec"), namespace)
        return namespace

    yield run_page
    plt.close("all")
    for image in tmp_path.glob("tutorial-*.png") if os.environ.get("ITNET_UPDATE_IMAGES") else ():
        Image.open(image).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(DOCS / "images" / image.name)


@pytest.mark.processes
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_examples_run(page, run_page):
    run_page(page, "python")


def test_the_cleaning_tutorial_repairs_its_faults(run_page):
    variables = run_page(DOCS / "tutorials/clean.md")
    truth, plant, clean = (variables[name] for name in ("truth", "plant", "clean"))
    assert set(variables["changes"]["sensor"]) == {"TI-104", "FI-102", "PI-103", "PI-101"}
    assert ((clean - truth).abs().max(skipna=False) < 0.5 * truth.std()).all()
    reviewed = pd.read_csv("reviewed.csv", index_col="Time", parse_dates=True)
    np.testing.assert_allclose(reviewed, clean.assign(**{"PI-103": plant["PI-103"]}), rtol=1e-3)


def test_the_monitoring_tutorial_finds_its_drift(run_page, capsys):
    variables = run_page(DOCS / "tutorials/monitor.md")
    findings = variables["findings"]
    assert findings.faulty["TI-102"][300:].mean() > 0.9
    assert [event.sensor for event in findings.events] == ["TI-102"] and not findings.changed[:200].any(axis=None)
    assert not variables["stream"].open_events
    assert '"sensors": ["TI-102"]' in capsys.readouterr().out


def test_the_emulation_tutorial_recovers_its_inputs(run_page):
    variables = run_page(DOCS / "tutorials/emulate.md")
    assert variables["surrogate"].validation_.relative_error < 0.02
    assert variables["indices"].total_order[[0, -1]].argmax(axis=1).tolist() == [0, 1]
    low, high = np.quantile(variables["posterior"].samples, [0.005, 0.995], axis=0)
    assert ((low < variables["true_inputs"]) & (variables["true_inputs"] < high)).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
