"""`Scorer.result()` as text."""

from typing import Any

from fastvp.metrics.frames import PSNR_CAP
from fastvp.metrics.scorer import METRICS, PREDICTORS

_DECIMALS = {"psnr": 2, "ssim": 4, "lpips": 4}


def _cell(metric: str, score: float | None) -> str:
    if score is None:
        return "-"
    if metric in _DECIMALS:
        return f"{score:.{_DECIMALS[metric]}f}"
    return f"{score:.0f}" if 1e4 <= score < 1e9 else f"{score:#.5g}"


def _cells(scores: dict[str, Any]) -> str:
    return "".join(f" {_cell(metric, scores[metric]):>9}" for metric in METRICS)


def _rows(label: str, pair: list[dict[str, Any]]) -> list[str]:
    return [
        f"{first:<19} {name.replace('_', ' '):<10}{_cells(scores)}"
        for first, name, scores in zip((label, ""), PREDICTORS, pair, strict=True)
    ]


def _heading(title: str, width: int = 30) -> list[str]:
    return ["", title.ljust(width) + "".join(f" {metric.upper():>9}" for metric in METRICS)]


def _legend(result: dict[str, Any]) -> str:
    return f"convention: {result['convention']}; MSE and MAE are {result['errors']}"


def _reasons(result: dict[str, Any]) -> list[str]:
    return [f"No {metric.upper()}: {reason}" for metric, reason in result.get("missing", {}).items()]


def format_scores(result: dict[str, Any]) -> str:
    """A table per predicted step and one per difficulty, each beside repeating the last frame.

    Args:
        result: from `Scorer.result()`.
    """
    everything = result["subsets"]["all"]
    model, last = (everything[name] for name in PREDICTORS)
    lines = [_legend(result), *_heading("Step")]
    for step, pair in enumerate(zip(model["steps"], last["steps"], strict=True), 1):
        lines += _rows(f"+{step}", list(pair))
    lines += _heading("Mean of the steps (clips)")
    for name, subset in result["subsets"].items():
        lines += _rows(f"{name} ({subset['clips']})", [subset[predictor] for predictor in PREDICTORS])
    lines.append("")
    if model["exact_frames"] or last["exact_frames"]:
        lines.append(
            f"Frames with no error count as {PSNR_CAP:g} dB: {model['exact_frames']} of the model's, "
            f"and {last['exact_frames']} of the repeated ones."
        )
    lines += _reasons(result)
    return "\n".join(lines).rstrip()


def format_comparison(results: list[dict[str, Any]]) -> str:
    """One table of several models' means over the same clips, above repeating the last frame.

    Args:
        results: each a `Scorer.result()` with the model's name as "run". Where their baselines differ, as
            they do at different frame sizes, each model is followed by its own.
    """
    means = [result["subsets"]["all"] for result in results]
    baselines = [_cells(mean["last_frame"]) for mean in means]
    rows = []
    for result, mean, baseline in zip(results, means, baselines, strict=True):
        rows.append((result["run"], mean["clips"], _cells(mean["model"])))
        if len(set(baselines)) > 1:
            rows.append(("  last frame", mean["clips"], baseline))
    if len(set(baselines)) == 1:
        rows.append(("last frame", means[0]["clips"], baselines[0]))
    width = max(len(name) for name, _, _ in rows)
    lines = [_legend(results[0]), *_heading(f"{'Run':<{width}} {'Clips':>7}", 0)]
    lines += [f"{name:<{width}} {clips:>7}{cells}" for name, clips, cells in rows]
    reasons = dict.fromkeys(line for result in results for line in _reasons(result))
    return "\n".join([*lines, "", *reasons]).rstrip()
