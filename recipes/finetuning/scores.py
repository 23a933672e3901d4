"""Validation scores, from a model's outputs and the targets."""

from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics


def scores_of(result: Any, is_regression: bool) -> dict[str, float]:
    outputs = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    return (regression_scores if is_regression else classification_scores)(outputs, result.label_ids)


def classification_scores(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """With two classes, `f1` is that of the second. With more it is the mean over those that occur."""
    predictions, average = logits.argmax(1), "binary" if logits.shape[1] == 2 else "macro"
    return {
        "accuracy": float(metrics.accuracy_score(targets, predictions)),
        "f1": float(metrics.f1_score(targets, predictions, average=average, zero_division=0)),
        "matthews_correlation": float(metrics.matthews_corrcoef(targets, predictions)) if np.ptp(targets) else 0.0,
    }


def regression_scores(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """What is constant correlates with nothing, and scores 0."""
    columns = [values.reshape(-1).astype(float) for values in (outputs, targets)]
    measures = {"pearson_correlation": stats.pearsonr, "spearman_correlation": stats.spearmanr}
    return {name: float(of(*columns).statistic) if all(map(np.ptp, columns)) else 0.0 for name, of in measures.items()}
