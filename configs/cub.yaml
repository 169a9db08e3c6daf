# The paper's grid on CUB-200-2011. Add --config configs/encoders.yaml to run its eight encoders.
data: cub
encoder: timm/resnet50.a1_in1k
num_calibration: [10, 30, 60]
far: [1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7]
draws: 500
cohort: 0.2
rules: [all]
output: cove-output/cub
