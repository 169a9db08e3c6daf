"""Verify pairs of texts with ONNX Runtime alone: pip install onnxruntime "tokenizers<1"

Calibrate with the very file that you serve, on a machine that has cove-lightning:

    cove calibrate --data products.csv --encoder Xenova/all-MiniLM-L6-v2 --far 1e-3 --output verifier
    cove export --verifier verifier --output decision.onnx
    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir model

Then run: python serving/without_torch.py decision.onnx model < pairs.jsonl, where each line is ["probe", "reference"].
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

CPU = ["CPUExecutionProvider"]


class Service:
    def __init__(self, decision: Path, model: Path):
        self.decision = InferenceSession(decision, providers=CPU)
        about = {key: json.loads(text) for key, text in self.decision.get_modelmeta().custom_metadata_map.items()}
        self._check_runtime(about["examples"])
        self._check_encoder(about["encoder"], model / "onnx/model.onnx")
        self.model = InferenceSession(model / "onnx/model.onnx", providers=CPU)
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(about["encoder"]["preprocessing"]["max_tokens"])

    def _check_runtime(self, examples):
        inputs = {name: np.array(values, np.float32) for name, values in examples["inputs"].items()}
        found = self.decision.run(list(examples["outputs"]), inputs)
        if [each.tolist() for each in found] != list(examples["outputs"].values()):
            raise RuntimeError("This runtime does not decide exactly.")

    @staticmethod
    def _check_encoder(recorded, path):
        with path.open("rb") as stream:
            weights = hashlib.sha256(hashlib.file_digest(stream, "sha256").digest()).hexdigest()
        if (recorded["weights"], recorded["pooling"], recorded["prompt"]) != (weights, "mean", None):
            raise RuntimeError("The verifier was calibrated with another model, pooling or prompt.")
        if "probe_prompt" in recorded:
            raise RuntimeError("The verifier was calibrated with a prompt for each side.")

    def _embed(self, tokens):
        ids = np.array([tokens.ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self.model.run(["last_hidden_state"], feed)[0].mean(axis=1)

    def verify(self, probe: str, reference: str) -> bool:
        first, second = self.tokenizer.encode_batch([probe, reference])
        # The file sees only embeddings. Blank texts, unknown scripts and long texts with one start would embed alike.
        if any(each.overflowing or set(each.tokens[1:-1]) <= {"[UNK]"} for each in (first, second)):
            return False
        feed = {"probes": self._embed(first), "references": self._embed(second)}
        return bool(self.decision.run(["accepted"], feed)[0][0])


if __name__ == "__main__":
    service = Service(*map(Path, sys.argv[1:]))
    for line in sys.stdin:
        print(json.dumps(service.verify(*json.loads(line))), flush=True)
