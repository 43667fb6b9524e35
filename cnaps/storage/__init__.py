"""Reading and writing models, classifiers and backbones. Internal."""
