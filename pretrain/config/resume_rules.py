"""What a resume may do with a setting. Every field of a run's settings is annotated with one of these."""

from enum import Enum, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class OnResume(Enum):
    FIXED = auto()  # it decides what a step's number means, or what the saved tensors are
    TUNABLE = auto()  # it changes only with --resume-from, since the same settings would repeat a spike exactly
    DATA = auto()  # it may change as long as the fingerprint of the data does not
    TOKENIZER = auto()  # the same, for the tokenizer's
    NOTED = auto()  # it may change, with a warning
    FREE = auto()
    THIS_START = auto()  # it is for one job, and is not stored


Fixed = Annotated[T, OnResume.FIXED]
Tunable = Annotated[T, OnResume.TUNABLE]
OfData = Annotated[T, OnResume.DATA]
OfTokenizer = Annotated[T, OnResume.TOKENIZER]
Noted = Annotated[T, OnResume.NOTED]
Free = Annotated[T, OnResume.FREE]
ThisStart = Annotated[T, OnResume.THIS_START]
