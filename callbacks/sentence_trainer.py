"""Fine-tune with SentenceTransformerTrainer, and keep the model with the best guaranteed TAR.

python callbacks/sentence_trainer.py FOLDER, where FOLDER holds the three tables of the Abt-Buy products.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from cove_lightning import COVEEvaluator, load_data, split_by_identity


def matching_pairs(rows):
    """Pair each probe with a reference of its identity."""
    references = {row["identity"]: row["text"] for row in rows if row["side"] == "reference"}
    probes = [row for row in rows if row["side"] == "probe" and row["identity"] in references]
    return Dataset.from_list([{"anchor": row["text"], "positive": references[row["identity"]]} for row in probes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    products = load_data(
        options.folder / "Buy.csv",
        references=options.folder / "Abt.csv",
        reference_encoding="cp1252",
        matches=options.folder / "abt_buy_perfectMapping.csv",
        match_columns=["idBuy", "idAbt"],
        input_column="name",
    )
    parts = split_by_identity(products, {"train": 0.6, "validation": 0.4})

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    evaluator = COVEEvaluator(parts["validation"], far=1e-3, name="abt_buy")
    before = evaluator(model)[evaluator.primary_metric]
    arguments = SentenceTransformerTrainingArguments(
        output_dir="cove-output/checkpoints",
        max_steps=options.steps,
        per_device_train_batch_size=32,
        learning_rate=1e-4,
        eval_strategy="steps",
        eval_steps=options.steps // 2,
        save_steps=options.steps // 2,
        load_best_model_at_end=True,
        metric_for_best_model=evaluator.primary_metric,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = SentenceTransformerTrainer(
        model, arguments, matching_pairs(parts["train"]), loss=MultipleNegativesRankingLoss(model), evaluator=evaluator
    )
    trainer.train()
    model.save_pretrained("cove-output/model")  # its card has the figures
    best = trainer.state
    print(
        f"TAR at a guaranteed FAR of 0.001: {before:.4f} before, {best.best_metric:.4f} at step {best.best_global_step}"
    )
