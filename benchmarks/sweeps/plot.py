"""The comparison's plot: perplexity against optimizer state."""

from pathlib import Path

from benchmarks.sweeps.tables import Scores
from common.plots import figure_at

_COLOURS = {"LeanAdamW": "#d1495b", "LeanMuon": "#d1495b", "AdamW": "#222222"}


def draw(found: dict[str, Scores], path: Path) -> None:
    means = [scores.mean for scores in found.values()]
    line_height, height = (max(means) - min(means)) / 20, 0.0
    with figure_at(path, 8, 4.6) as figure:
        axes = figure.subplots()
        for label, scores in sorted(found.items(), key=lambda item: item[1].mean):
            size, mean, colour = scores.bytes_a_parameter, scores.mean, _COLOURS.get(scores.run.optimizer, "#00798c")
            axes.errorbar(size, mean, [[mean - min(scores.losses)], [max(scores.losses) - mean]], fmt="o", color=colour)
            # Crowded points get their names in a column at the right, each at least a line above the one before.
            height = height if size < 1 else max(mean, height + line_height)
            line = {"arrowstyle": "-", "color": colour, "alpha": 0.3, "relpos": (0, 0.5)}
            place = (1.15 * size, mean) if size < 1 else (11, height)
            axes.annotate(label, (size, mean), place, arrowprops=line, fontsize=9, color=colour, va="center")
        axes.set(xscale="log", xlim=(0.03, 150), xlabel="Optimizer state, bytes a parameter")
        axes.set_ylabel("Validation perplexity (lower is better)")
        axes.set_xticks(ticks := [0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8], map(str, ticks))
        axes.set_title("A LLaMA of 0.86M parameters on 1.2M tokens: three seeds at the best rate", loc="left", size=10)
        axes.grid(alpha=0.25)
