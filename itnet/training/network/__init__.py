"""Training of the input-training network and masked PCA. The entry points are in fit.py and linear.py."""
