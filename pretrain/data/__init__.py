"""From users' files to masked micro-batches. A batch is a pure function of corpus, seed and step."""

from pretrain.data.batch import Batch
from pretrain.data.load import load_data, load_eval_set
from pretrain.data.read.delimited import column_key
from pretrain.data.read.tables import read_table
from pretrain.data.sampling.order import EvalSet, TrainingData
from pretrain.data.sampling.prefetch import prefetch
from pretrain.data.tokenize.loading import load_tokenizer
from pretrain.data.tokenize.tokenizer import Tokenizer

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
