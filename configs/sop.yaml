# The paper's grid on Stanford Online Products. Add --config configs/encoders.yaml to run its eight encoders.
data: sop
encoder: timm/resnet50.a1_in1k
num_calibration: [30, 100, 300, 1000, 3000, 10000]
far: [1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7]
draws: 500
cohort: 0.2
rules: [oracle, u_conformal, disjoint, disjoint_pac, quantile, binomial, pair_conformal]  # bootstrap is slow at these sizes
output: cove-output/sop
