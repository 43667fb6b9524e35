"""Few-shot image classification in one forward pass, with calibrated uncertainty."""

import lazy_loader

# The names in __init__.pyi load on first use, so that the command line answers --help without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
