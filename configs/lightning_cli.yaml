# python callbacks/lightning_cli.py validate --config configs/lightning_cli.yaml
seed_everything: 0
model:
  class_path: cove_lightning.load_encoder
  init_args:
    name: timm/resnet18.a1_in1k
    image_size: 112
data:
  class_path: cove_lightning.IdentityDataModule
  init_args:
    data: glyphs
    data_options: {max_identities: 100}
trainer:
  callbacks:
    - class_path: cove_lightning.COVECallback
      init_args:
        far: [1e-2, 1e-3]
        save_report: true
