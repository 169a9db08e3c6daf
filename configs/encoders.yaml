# The paper's eight encoders, for any data: cove evaluate --config configs/cub.yaml --config configs/encoders.yaml
# As in the paper, CLIP is built with plain GELU and without its projection.
runs:
  - {name: DINOv2-S, encoder: timm/vit_small_patch14_dinov2.lvd142m, image_size: 224, crop: 0.875}
  - {name: DINOv2-B, encoder: timm/vit_base_patch14_dinov2.lvd142m, image_size: 224, crop: 0.875}
  - {name: DINOv2-L, encoder: timm/vit_large_patch14_dinov2.lvd142m, image_size: 224, crop: 0.875}
  - {name: CLIP-B/16, encoder: timm/vit_base_patch16_clip_224.openai, pooling: pooled}
  - {name: CLIP-L/14, encoder: timm/vit_large_patch14_clip_224.openai, pooling: pooled}
  - {name: SigLIP-B/16, encoder: timm/vit_base_patch16_siglip_224.webli}
  - {name: ResNet-50, encoder: timm/resnet50.a1_in1k}
  - {name: ConvNeXt-B, encoder: timm/convnext_base.fb_in22k_ft_in1k}
