"""Metrics that compare predictions with references. To add one, subclass `Metric` and list it in a task's `metrics`."""

from seqloom.metrics.base import Metric, Scorer, format_scores, scores_by_set

__all__ = ["Metric", "Scorer", "format_scores", "scores_by_set"]
