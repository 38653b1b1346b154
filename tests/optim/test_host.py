"""What we add to an update on the host, held by a count of Python calls."""

import pytest

from benchmarks.host import python_calls, stubbed_launches
from benchmarks.recipes import FOREIGN, RECIPES
from benchmarks.updates import Updates
from tests.support.processes import assert_success, launch


def calls_of_an_update():
    recipe = RECIPES["WMT big"].tiny()
    jobs = {
        "stock": recipe.flags(False, "adam"),
        "optimiser": recipe.flags(False, "fused_adam"),
        "drop-in": recipe.flags(True, "adam"),
        "foreign": recipe._replace(fused=f"fused_foreign {FOREIGN}").flags(True, "adam"),
    }
    counts = {}
    with stubbed_launches():
        for name, flags in jobs.items():
            update = Updates(flags, "--cpu")
            update(), update()
            counts[name] = python_calls(update)
    return counts


@pytest.mark.slow
def test_an_update_makes_few_more_python_calls_than_stocks():
    pytest.importorskip("triton")
    assert_success(outcomes := launch(calls_of_an_update))
    extra = {name: count - outcomes[0].value["stock"] for name, count in outcomes[0].value.items()}
    assert extra["optimiser"] <= 0 and extra["drop-in"] <= 1500 and extra["foreign"] <= 1500, extra
