# Table 1 of the paper, printed beside its published values. Their FAR / level is good to about 0.09 (95%).
# The paper pinned no checkpoints, so expect close agreement and not equality.
num_calibration: [60]
far: [1e-3]
draws: 500
cohort: 0.2
rules: [oracle, quantile, binomial, bootstrap]
output: cove-output/table1
runs:
  - name: Cars, CLIP-B/16
    data: cars
    encoder: timm/vit_base_patch16_clip_224.openai
    pooling: pooled
    published: {far_over_level: 1.03, tar: 0.074, oracle_tar: 0.08, quantile_far_over_far: 1.3, share_over_level: 0.41}
  - name: Cars, DINOv2-B
    data: cars
    encoder: timm/vit_base_patch14_dinov2.lvd142m
    image_size: 224
    crop: 0.875
    published: {far_over_level: 0.94, tar: 0.057, oracle_tar: 0.064, quantile_far_over_far: 1.4, share_over_level: 0.32}
  - name: Cars, ResNet-50
    data: cars
    encoder: timm/resnet50.a1_in1k
    published: {far_over_level: 0.99, tar: 0.015, oracle_tar: 0.016, quantile_far_over_far: 1.4, share_over_level: 0.34}
  - name: CUB, CLIP-B/16
    data: cub
    encoder: timm/vit_base_patch16_clip_224.openai
    pooling: pooled
    published: {far_over_level: 0.91, tar: 0.063, oracle_tar: 0.069, quantile_far_over_far: 1.3, share_over_level: 0.34}
  - name: CUB, DINOv2-B
    data: cub
    encoder: timm/vit_base_patch14_dinov2.lvd142m
    image_size: 224
    crop: 0.875
    published: {far_over_level: 0.97, tar: 0.167, oracle_tar: 0.178, quantile_far_over_far: 1.2, share_over_level: 0.34}
