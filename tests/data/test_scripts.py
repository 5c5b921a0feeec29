import runpy

from pretrain.data import read_table
from tests.data.corpora import SAMPLES, load, write_documents
from tests.helpers import ROOT

ARTICLE = "Otters\nOtters swim in rivers.\n\nDiet\nThey eat fish.\n\nReferences\nSmith, A. Otters."
BOOK = (
    "Licence.\n*** START OF THIS PROJECT GUTENBERG EBOOK OTTERS ***\nIt swam.\n*** END OF THIS PROJECT GUTENBERG EBOOK"
)


def test_the_standard_corpus_is_cleaned_and_resumes(tmp_path):
    script = runpy.run_path(str(ROOT / "data" / "build_corpus.py"))
    for name, text, clean in (
        ("wikipedia", ARTICLE, "Otters swim in rivers.\nThey eat fish."),
        ("books", BOOK, "It swam."),
    ):
        # A local repository of two files stands in for the hub's.
        (repository := tmp_path / f"hub-{name}").mkdir()
        for number in range(2):
            write_documents(repository / f"train-{number}.jsonl", [text, ""])
        source = script["SOURCES"][name]._replace(dataset=str(repository), config=None, split="train")
        script["fetch"](source, tmp_path / name)
        first, second = sorted((tmp_path / name).iterdir())
        written = first.stat().st_mtime_ns
        second.unlink()
        script["fetch"](source, tmp_path / name)
        assert list(read_table(first)) == list(read_table(second)) == [{"text": clean}]
        assert first.stat().st_mtime_ns == written


def test_the_samples_are_what_their_script_writes(tmp_path):
    runpy.run_path(str(ROOT / "data" / "make_samples.py"))["main"](tmp_path)
    for name in ("prose.txt", "documents.jsonl", "documents.csv", "documents.tsv"):
        assert (tmp_path / name).read_bytes() == (SAMPLES / name).read_bytes()
    assert load(data=(str(tmp_path / "hdf5"),), tokenizer=str(tmp_path / "hdf5")).samples_per_epoch > 10
