"""The tasks, a file each. `base.py` says what a task is, and docs/library.md shows how to add one."""

from seqloom.tasks.base import TASKS, Task, TrainedModel, find_task
from seqloom.tasks.classify import ClassificationTask
from seqloom.tasks.image import ImageTask
from seqloom.tasks.lm import LanguageModelTask
from seqloom.tasks.tag import TaggingTask
from seqloom.tasks.translation import TranslationTask

__all__ = [
    "TASKS",
    "ClassificationTask",
    "ImageTask",
    "LanguageModelTask",
    "TaggingTask",
    "Task",
    "TrainedModel",
    "TranslationTask",
    "find_task",
]
