"""The tasks beside translation. Each is a reader, a network and a predictor, in one file."""

from typing import Any

from seqloom.errors import SeqloomError
from seqloom.inference.predictor import TASKS, Predictor
from seqloom.inference.translator import Translator
from seqloom.tasks.classify import Classifier
from seqloom.tasks.image import ImageClassifier
from seqloom.tasks.lm import LanguageModel
from seqloom.tasks.tag import Tagger

__all__ = ["Classifier", "ImageClassifier", "LanguageModel", "Tagger", "Translator", "find_task"]


def find_task(name: str) -> type[Predictor[Any]]:
    """A name never imports anything: a task of the user's is known once the user has imported its class."""
    if name not in TASKS:
        raise SeqloomError(f"task: {name} is none of {', '.join(TASKS)}; if it is your own, import its class first")
    return TASKS[name]
