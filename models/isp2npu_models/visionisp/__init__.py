"""VisionISP (Wu et al., 2019): a denoiser, a tone mapper and a scaler trained for a network."""
