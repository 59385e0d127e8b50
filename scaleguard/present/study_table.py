"""A scaling study as the terminal shows it: the comparison, and then the forecast."""

from ..scaling.study import Study
from .comparison_table import print_comparison
from .console import Console, TextTable
from .forecast_table import sizes_table


def print_study(console: Console, study: Study) -> None:
    print_comparison(console, study)
    if study.forecast:
        console.table(forecast_tables(study)["forecast"])
        console.say(study.forecast.verdict)
        if study.forecast.bandwidth_bits_per_s is None:
            console.say(
                "No link between hosts was measured, so the forecast takes one host to fit all ranks."
            )
    console.say(f"\nThe runs are in {study.folder}; `scaleguard compare` and `scaleguard forecast` read it.")


def forecast_tables(study: Study) -> dict[str, TextTable]:
    title = "Forecast, with the largest run's batch per rank"
    return {"forecast": sizes_table(study.forecast, title)} if study.forecast else {}
