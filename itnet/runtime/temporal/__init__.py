"""The frozen temporal model, which estimates missing values from neighbouring rows as well as their own."""
