"""Evaluate from YAML: python callbacks/lightning_cli.py validate --config configs/lightning_cli.yaml"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
