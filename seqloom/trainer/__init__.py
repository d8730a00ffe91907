"""Training. `run.py` starts a run from its `plan/`, `loop.py` trains, and `engine/engine.py` makes one update."""
