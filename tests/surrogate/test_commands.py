"""The ``itnet surrogate`` commands, from a table of runs to the next runs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from itnet.cli import main

LOAD = "<b>load</b> $_$"


def simulate_runs(inputs):
    levels = {
        f"stress{k}": np.sin(k * inputs.width + inputs[LOAD]) + 2 * (inputs.material == "steel") for k in range(3)
    }
    return inputs.assign(**levels)


def test_the_commands_serve_a_study(tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        assert main(["surrogate", *" ".join(arguments).split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    inputs = pd.DataFrame(np.random.default_rng(0).random((70, 2)), columns=["width", LOAD])
    runs = simulate_runs(inputs.assign(material=np.resize(["steel", "brass"], 70)))
    runs.insert(0, "name", [f"case {index}" for index in runs.index])
    training = runs[:60].assign(weight=2, state="done")
    training.loc[4, "stress0":"stress2"] *= 50
    training.loc[9, ["stress0", "stress1", "stress2", "state"]] = [np.nan] * 3 + ["crashed"]
    training.to_csv("runs.csv", index=False)
    runs[60:].to_csv("cases.csv", index=False)
    runs[60:61].filter(like="stress").to_csv("measured.csv", index=False)

    fitted = run_command("fit runs.csv --outputs stress* --weights weight --groups name -o m --report page.html")
    assert fitted["model"]["inputs"] == ["width", LOAD, "material"]
    assert (fitted["validation"]["suspect_runs"], fitted["validation"]["failed_runs"]) == ([5], [10])
    page = Path("page.html").read_text("utf-8")
    assert page.count("data:image/svg+xml") == 3
    assert LOAD not in page

    assert run_command("predict m cases.csv -o predicted.csv --std")["rms_error"] < 0.01
    assert (pd.read_csv("predicted.csv")["stress1 std"] > 0).all()

    indices = run_command("sensitivity m -o indices.csv")
    assert np.argmax(indices["total_order"]) == 2
    assert len(pd.read_csv("indices.csv")) == 9
    assert run_command("sensitivity m --range material=steel width=0.2:0.4")["total_order"][2] == 0

    width, _, material = run_command("calibrate m measured.csv --noise-std 0.002 -o posterior.csv")["inputs"]
    assert width["best"] == pytest.approx(runs.width[60], abs=0.03)
    assert material["probabilities"]["steel"] > 0.99
    assert pd.read_csv("posterior.csv").shape == (2000, 3)

    run_command("suggest m 5 -o next.csv")
    simulate_runs(pd.read_csv("next.csv")).to_csv("new.csv", index=False)
    assert training.stress1[0].tobytes() not in Path("m").read_bytes()
    assert main(["surrogate", "update", "m", "new.csv", "-o", "m"]) != 0
    assert "--keep-runs" in capsys.readouterr().err
    run_command("fit runs.csv --outputs stress* --weights weight --groups name --keep-runs -o m")
    assert run_command("update m new.csv -o m")["validation"]["held_out_runs"] == 63
    assert training.stress1[0].tobytes() in Path("m").read_bytes()
