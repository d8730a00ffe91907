"""Using a trained model: inputs in, predictions and scores out. It imports no training library."""
