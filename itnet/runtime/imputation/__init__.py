"""The frozen row model, which estimates missing values."""
