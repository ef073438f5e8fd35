"""The user's own sensor table, given with --table: any file that the command line reads."""

import numpy as np
import pytest

from bench.fill_protocol import make_task
from bench.shapes import compute_rms
from bench.test_fill import RIVALS
from itnet import ITNet, ITNetImputer, MaskedPCA
from itnet.io.options import ReadOptions
from itnet.io.reader import read_table


@pytest.fixture(scope="module")
def task(request):
    sheet = read_table(request.config.getoption("table") or pytest.skip("needs --table"), ReadOptions())
    return make_task(np.asarray(sheet.values, float), sheet.names, "random cells")


def test_reconstruction(task, measure_seconds, record):
    """Standardized RMSE on held-out time blocks, with the number of components that ITNet chooses."""
    net = ITNet()
    seconds = measure_seconds(lambda: net.fit(task.train), 0)
    models = {"ITNet": net, "PCA": MaskedPCA(net.n_components_).fit(task.train)}
    errors = {
        name: compute_rms((model.reconstruct(task.truth) - task.truth) / task.std) for name, model in models.items()
    }
    record("Your table: reconstruction", components=net.n_components_, **errors, **{"ITNet seconds": seconds})


@pytest.mark.filterwarnings("ignore")
def test_filling(task, measure_seconds, record):
    """Standardized RMSE on 15% hidden cells of held-out time blocks. Each rival has the best of its settings."""
    for name, settings in ({"ITNetImputer": [lambda train: ITNetImputer().fit(train).transform]} | RIVALS).items():
        errors: list[float] = []
        seconds = [
            measure_seconds(
                lambda fit=fit, errors=errors: errors.append(task.compute_rmse(fit(task.train)(task.masked))), 0
            )
            for fit in settings
        ]
        record("Your table: filling", method=name, RMSE=min(errors), seconds=min(seconds))
