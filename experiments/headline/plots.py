"""The pictures of the performance page."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from experiments.headline.page import comparison
from experiments.headline.results import Result
from experiments.headline.works import SERIES


def beside_peers(results: Mapping[str, Result]) -> Figure:
    bars = [
        (f"{name}, beside {peer}".replace("`", ""), result.seconds[1], theirs)
        for name, result in results.items()
        for peer, theirs in result.peers.items()
    ]
    figure = Figure(figsize=(9, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh([bar[0] for bar in bars], [theirs / ours - 1 for _, ours, theirs in bars], left=1)
    axes.bar_label(drawn, [comparison(ours, theirs) for _, ours, theirs in bars], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.005, 5000), xlabel="The peer's time over ours, on two threads", frame_on=False)
    axes.invert_yaxis()
    return figure


def growth(results: Mapping[str, Result]) -> Figure:
    figure = Figure(figsize=(3.4 * len(SERIES), 3.4), layout="constrained")
    for axes, (series, sizes) in zip(figure.subplots(1, len(SERIES), sharey=True), SERIES.items(), strict=True):
        runs = {size: results[name].two_threads for size in sizes if (name := f"{series}: {size}") in results}
        axes.plot(list(runs), [run.server_seconds for run in runs.values()], "o", label="server")
        axes.plot(list(runs), [run.client_seconds for run in runs.values()], "s", label="client")
        axes.set(title=series.replace("`", ""), yscale="log")
        axes.tick_params("x", labelrotation=30)
        axes.grid(axis="y")
    figure.axes[0].set_ylabel("Seconds for a call, on two threads")
    figure.axes[0].legend()
    return figure
