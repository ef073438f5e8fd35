"""Training of surrogates and their output layer. The entry point is `fit.fit_emulator`."""
