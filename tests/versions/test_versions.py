"""The product at the oldest releases that setup.cfg admits, and its exports in the last release of transformers 4."""

import json

import pytest
import torch
import transformers

from pretrain.model.io.huggingface import save_stock
from tests.data.corpora import prose, write_documents
from tests.data.test_published_tokenizers import PUBLISHED, TEXTS, publish, save_beside_its_model
from tests.helpers import cli
from tests.model.test_families import CASES, make
from tests.model.tiny_configs import tiny_config
from tests.versions.environments import lower_bounds, make_environment, pins, run

pytestmark = pytest.mark.long

# Each model is trained with a tokenizer of a type that is trained here, or of a kind that is published.
MODELS = {
    "bert": "wordpiece",
    "modernbert": "bpe",
    "roberta": "vocab-and-merges",
    "xlm-roberta": "unigram",
    "distilbert": "distilbert",
    "electra": "characters",
    "mpnet": "mpnet",
    "albert": "albert",
    "deberta-v2 v3": "deberta-v2",
    "esm": "esm",
}
# Between them, these use every dependency and every command.
AT_THE_BOUNDS = [
    "tests/config/test_recipes.py",
    "tests/data/test_formats.py",
    "tests/data/test_odd_inputs.py",
    "tests/data/test_published_tokenizers.py::test_the_files_of_each_kind",
    "tests/data/test_shards.py",
    "tests/data/test_tokenizer_types.py",
    "tests/engines/test_onnx_engine.py::test_losses_and_gradients_are_the_torch_engines",
    *(f"tests/model/test_families.py::test_loss_and_every_gradient_match_stock[{case}]" for case in MODELS),
    "tests/run/test_adapt.py::test_a_run_starts_from_the_very_weights_and_tokenizer",
    "tests/run/test_modern_bert.py::test_models_and_classifiers_export",
    "tests/stored/test_stored.py",
    "tests/tasks/test_compare.py::test_each_model_is_judged_against_the_first",
    "tests/tools/test_check.py::test_it_leaves_nothing_and_foretells_the_runs_files",
    "tests/tools/test_evaluate.py::test_the_figures_are_the_same_on_three_ranks",
    "tests/tools/test_export.py::test_onnx_takes_any_batch_and_answers_as_stock_transformers",
    "tests/tools/test_report.py::test_the_figures_are_the_runs_and_there_is_a_plot",
]
# The two releases disagree on these even when `transformers` itself has saved them.
STOCK_DISAGREES = {
    "bert untied": "4.57 ties the decoder's bias whatever the configuration says",
    "deberta-v2 conv": "4.57 cannot load the head of legacy=False",
    "funnel": "5 zeroes the padding token's embedding as it loads",
    "luke": "only 4.57 ties the decoder to the embeddings",
}
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
texts, results = json.loads(sys.argv[2]), {}
for folder, kind in json.loads(sys.argv[3]).items():
    results[folder] = dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt"))
    if kind:
        model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"], (folder, report)
        results[folder]["logits"] = model(**results[folder]).logits.detach()
torch.save(results, sys.argv[1])
"""
FAMILIES_IN_TRANSFORMERS_4 = """
import json, pathlib, sys, torch, transformers
top, results = pathlib.Path(sys.argv[1]), {}
for config in top.glob("*/config.json"):
    if json.loads(config.read_text())["model_type"] in transformers.CONFIG_MAPPING:
        model, report = transformers.AutoModelForMaskedLM.from_pretrained(config.parent, output_loading_info=True)
        results[config.parent.name] = report["missing_keys"], model(torch.arange(5, 45)[None]).logits.detach()
torch.save(results, top / "results.pt")
"""


def test_the_product_works_at_its_lower_bounds(tmp_path):
    tools = pins("pytest", "pytest-timeout", "hypothesis", "scikit-learn", "fugashi", "unidic-lite")
    python = make_environment(tmp_path / "oldest", [*lower_bounds(), *tools])
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests", *AT_THE_BOUNDS)


@pytest.fixture(scope="module")
def python_4(tmp_path_factory):
    requirements = ["transformers==4.57.*", *pins("fugashi", "unidic-lite")]
    return make_environment(tmp_path_factory.mktemp("transformers-4"), requirements)


@pytest.fixture
def in_transformers_4(python_4, tmp_path):
    """Takes texts, and folders with the class to load each as. Gives each one's inputs and logits."""

    def results(texts, kinds):
        run(python_4, "-c", IN_TRANSFORMERS_4, tmp_path / "results.pt", json.dumps(texts), json.dumps(kinds))
        return torch.load(tmp_path / "results.pt", weights_only=True)

    return results


def test_transformers_4_gives_the_same_logits_for_every_family_that_it_has(python_4, tmp_path):
    for case in set(CASES) - set(STOCK_DISAGREES):
        model, _ = make(case)
        for name, buffer in model.named_buffers():
            if case == "esm" and name.endswith("inv_freq"):
                buffer.copy_(buffer.bfloat16())  # the published ones are rounded too
        (tmp_path / case).mkdir()
        save_stock(model, tmp_path / case)
    run(python_4, "-c", FAMILIES_IN_TRANSFORMERS_4, tmp_path)
    results, wrong = torch.load(tmp_path / "results.pt", weights_only=True), {}
    for case, (missing, theirs) in results.items():
        ours = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / case)(torch.arange(5, 45)[None]).logits
        if missing or not torch.allclose(theirs, ours, atol=1e-5, rtol=1e-5):
            wrong[case] = missing, (theirs - ours).abs().max().item()
    assert len(results) >= 30 and wrong == {}


def test_transformers_4_reads_every_kind_of_saved_tokenizer(in_transformers_4, tmp_path):
    saved = {str(tmp_path / f"saved-{name}"): publish(name, tmp_path) for name in PUBLISHED}
    tokenizers = {folder: save_beside_its_model(source, tmp_path / folder) for folder, source in saved.items()}
    for folder, inputs in in_transformers_4(TEXTS, dict.fromkeys(saved)).items():
        tokenizer = tokenizers[folder]
        theirs = [
            ids[mask == 1].tolist() for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        ]
        assert theirs == [[tokenizer.cls_id, *ids, tokenizer.sep_id] for ids in tokenizer.encode(TEXTS)], folder


def test_exports_give_the_same_ids_and_logits_in_transformers_4(in_transformers_4, tmp_path):
    kinds = {}
    for case, tokenizer in MODELS.items():
        (work := tmp_path / case).mkdir()
        config = tiny_config(case) | {"initializer_range": 0.2}
        config |= {"global_rope_theta": 500.0, "local_rope_theta": 20.0} if case == "modernbert" else {}
        del config["vocab_size"]
        (work / "config.json").write_text(json.dumps(config))
        text = write_documents(work / "a.jsonl", ["MKTAYIAKQR" * n for n in range(30)] if case == "esm" else prose(30))
        flags = ["--tokenizer", publish(tokenizer, work)] if tokenizer in PUBLISHED else ["--tokenizer-type", tokenizer]
        flags += ["--model", work / "config.json", "--data", text, "--max-seq-length", 32, "--global-batch-size", 4]
        flags += ["--device", "cpu", "--precision", "fp32", "--max-steps", 2, "--eval-samples", 4]
        cli(*flags, "--output-dir", work / "run")
        cli("export", work / "run", "--output-dir", work / "model")
        kinds[str(work / "model")] = "AutoModelForMaskedLM"
        if case in ("bert", "modernbert", "mpnet"):
            rows = "".join(f"{number % 2}\t{each}\n" for number, each in enumerate(prose(8)))
            (table := work / "labelled.tsv").write_text(f"label\ttext\n{rows}")
            flags = ["--train", table, "--test", table, "--epochs", 1, "--max-seq-length", 32, "--device", "cpu"]
            cli("finetune", work / "model", *flags, "--output-dir", work / "classifier")
            kinds[str(work / "classifier")] = "AutoModelForSequenceClassification"

    texts = [text[:40] for text in TEXTS]
    for folder, theirs in in_transformers_4(texts, kinds).items():
        ours = dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt"))
        ours["logits"] = getattr(transformers, kinds[folder]).from_pretrained(folder)(**ours).logits.detach()
        if ours["logits"].ndim == 3:
            for each in (ours, theirs):
                each["logits"] = each["logits"][each["attention_mask"] == 1]
        torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=1e-5, msg=lambda text, at=folder: f"{at}: {text}")
