"""The scikit-learn estimators: they validate, call training, and delegate to the frozen model."""
