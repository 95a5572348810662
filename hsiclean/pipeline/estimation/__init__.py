"""The scene model, and the E-step and M-step that estimate it. `hsiclean.pipeline.model_fit` runs the EM loop."""
