"""The model families of transformers that seqloom loads and exports. To add one, write its file, and list it here."""

from seqloom.interop.families.base import Family
from seqloom.interop.families.marian import MARIAN, PEGASUS
from seqloom.interop.families.t5 import T5
from seqloom.interop.families.t5gemma import T5GEMMA

__all__ = ["FAMILIES", "T5", "Family"]

FAMILIES = {family.model_type: family for family in (MARIAN, PEGASUS, T5, T5GEMMA)}
