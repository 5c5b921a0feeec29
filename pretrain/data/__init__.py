"""From users' files to masked micro-batches. A batch is a pure function of corpus, seed and step."""

from pretrain.data.ahead import prefetch
from pretrain.data.batch import Batch
from pretrain.data.load import load_data, load_eval_set
from pretrain.data.sets import EvalSet, TrainingData
from pretrain.data.tables import column_key, read_table
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.tokenizer_files import load_tokenizer

__all__ = [
    "Batch",
    "EvalSet",
    "Tokenizer",
    "TrainingData",
    "column_key",
    "load_data",
    "load_eval_set",
    "load_tokenizer",
    "prefetch",
    "read_table",
]
