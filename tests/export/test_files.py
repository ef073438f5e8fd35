"""Exports check their arguments, replace files whole or not at all, and work from the command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import run_compiler
from models import ROWS, fit_model

import itnet
from itnet.cli import main
from itnet.runtime.export import c_source, onnx_models


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("kind", ["ITNetImputer", "SensorMonitor", "RotatedPCA"])
def test_an_unsupported_model_says_why(kind):
    for export in (fit_model(kind).export_c, fit_model(kind).model_.export_onnx):
        with pytest.raises(ValueError, match=f"{kind} cannot be exported.*: .+"):
            export("model.c")
    assert not list_files()


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(ValueError, match="not fitted"):
        itnet.Surrogate().export_c("model.c")


@pytest.mark.parametrize("prefix", ["", "1a", "_a", "a b", "a\n", "é", "a;b", None])
def test_an_invalid_prefix_is_refused(prefix):
    with pytest.raises(ValueError, match="prefix="):
        fit_model("MaskedPCA").export_c("model.c", prefix)
    assert not list_files()


@pytest.mark.parametrize("name", ["model.h", "model", "a??=.c", 'a".c', "a\nb.c"])
def test_an_invalid_file_name_is_refused(name):
    with pytest.raises(ValueError, match=r"must end in \.c|#include"):
        fit_model("MaskedPCA").export_c(name)
    assert not list_files()


def test_a_model_beyond_the_size_limit_is_refused(monkeypatch):
    for module, export in ((c_source, fit_model("ITNet").export_c), (onnx_models, fit_model("ITNet").export_onnx)):
        monkeypatch.setattr(module, "MAX_VALUES", 10)
        with pytest.raises(ValueError, match="export is 10"):
            export("model.c")


@pytest.mark.parametrize("name", ["model.c", "model.h", "model.onnx"])
def test_a_model_file_is_never_replaced(name):
    estimator = fit_model("MaskedPCA")
    estimator.save(name)
    output = name.replace(".h", ".c")
    with pytest.raises(ValueError, match="never replaces"):
        (estimator.export_onnx if name == "model.onnx" else estimator.export_c)(output)
    assert main(["export", name, "-o", output]) == 1
    assert list_files() == [name]
    np.testing.assert_array_equal(itnet.load(name).transform(ROWS), estimator.transform(ROWS))


def test_a_failed_export_keeps_both_earlier_files():
    Path("model.c").write_text("earlier")
    Path("model.h").mkdir()
    with pytest.raises(OSError, match="not a regular file"):
        fit_model("MaskedPCA").export_c("model.c")
    assert (Path("model.c").read_text(), list_files()) == ("earlier", ["model.c", "model.h"])


def test_the_command_writes_what_the_estimator_does(capsys):
    fit_model("ITNet").save("net.itnet")
    Path("api").mkdir()
    fit_model("ITNet").export_c("api/net.c", prefix="net")
    fit_model("ITNet").export_onnx("api/net.onnx")
    assert main(["export", "net.itnet", "-o", "net.c", "--prefix", "net", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"written": {"output": "net.c", "header": "net.h"}}
    assert main(["export", "net.itnet", "-o", "net.onnx"]) == 0
    for name in ("net.c", "net.h", "net.onnx"):
        assert Path(name).read_bytes() == Path("api", name).read_bytes()
    for arguments, message in [(["net.txt"], "must end in .c or .onnx"), (["a.onnx", "--prefix", "a"], "only to C")]:
        assert main(["export", "net.itnet", "-o", *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.processes
def test_c_export_needs_neither_onnx_nor_scikit_learn():
    fit_model("MaskedPCA").save("pca.itnet")
    script = """
import sys
sys.modules.update(onnx=None, sklearn=None, scipy=None, pandas=None)
import itnet.runtime
model = itnet.runtime.load("pca.itnet")
assert "jinja2" not in sys.modules
model.export_c("pca.c")
model.export_onnx("pca.onnx")
"""
    search_path = f"import sys; sys.path.insert(0, {str(Path(itnet.__file__).parents[1])!r})"
    result = subprocess.run([sys.executable, "-c", search_path + script], capture_output=True, text=True)
    assert "pip install 'itnet[onnx]'" in result.stderr.splitlines()[-1]
    assert list_files() == ["pca.c", "pca.h", "pca.itnet"]


def test_the_documented_program_prints_the_documented_output():
    page = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
    example, program, expected = (
        re.search(rf"^```{kind}\n(.*?)^```", page, re.M | re.S)[1] for kind in ("python", "c", "text")
    )
    exec(example, {})
    Path("main.c").write_text(program)
    fit_model("Surrogate").export_c("other.c", prefix="other")  # two models link into one program
    run_compiler("main.c", "heater.c", "other.c", "-o", "main")
    output, number = subprocess.check_output(["./main"], text=True), r"\d+\.\d+"
    assert re.sub(number, "", output) == re.sub(number, "", expected)
    np.testing.assert_allclose(*(np.array(re.findall(number, text), float) for text in (output, expected)), atol=1.0)
