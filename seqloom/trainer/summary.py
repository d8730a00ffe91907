"""The last lines of a run's log."""

from seqloom.metrics import format_scores, scores_by_set
from seqloom.trainer.checkpoint.published import PublishedModel
from seqloom.trainer.selection import Selection

_WEIGHTS = {"model": "it was", "ema": "the moving average", "average": "the average of checkpoints"}


def summary(step: int, selection: Selection, model: PublishedModel) -> str:
    text = f"Trained for {step:,} updates"
    if selection.is_out_of_patience:
        text += f", when {selection.stale} validations in a row had found no better model"
    text += f". The model is in {model.folder}"
    best = model.scores or selection.best
    if best is None:
        return text
    name = str(selection.config.best_by).replace("loss", "nll")
    score = format_scores({name: best[f"valid/{name}"]})
    lines = [f"{text}, as {_WEIGHTS[best.get('weights', 'model')]} at update {best['step']:,} ({score})"]
    if selection.initial:
        after = scores_by_set(best)
        for each, before in scores_by_set(selection.initial).items():
            lines += [f"{each} before: {format_scores(before)}", f"{each} after:  {format_scores(after[each])}"]
        if best["step"] == 0:
            lines.append("No update validated better than model.init, so the model has its weights")
    return "\n".join(lines)
