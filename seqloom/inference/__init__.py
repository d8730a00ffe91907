"""Using a trained model: text in, text and scores out. It imports no training library."""
