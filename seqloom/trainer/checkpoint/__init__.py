"""What a run keeps on disk: its `run_folder`, its checkpoints (`format`, `writer`) and its `published` model."""
