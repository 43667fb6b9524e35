"""How images are resized and normalised for a network."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """Images are resized to a square, scaled to [0, 1], and normalised by `mean` and `std`.

    Attributes:
        image_size: The side of the square, in pixels.
        mean: What is subtracted from red, green and blue.
        std: What they are then divided by.
        resize: "antialias" (bilinear), "bicubic" or "meta-dataset", which stretch the whole image, or
            "crop-bilinear" or "crop-bicubic", which keep its central square.
        draft: Decode large JPEGs at a reduced scale, which is quicker and changes their pixels a little.
        value_range: The values of black and of white in images that bring none. A task has its examples'.

    Examples:
        >>> from cnaps import Preprocessing
        >>> Preprocessing(224, mean=[0.5] * 3, std=[0.5] * 3, resize="bicubic").mean
        (0.5, 0.5, 0.5)
    """

    image_size: int = 84
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    resize: str = "antialias"
    draft: bool = False
    # Left out of repr, which is the cache key.
    value_range: Sequence[float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # JSON gives lists, and a loaded model's preprocessing should equal the one that was saved.
        for name in ("mean", "std", *["value_range"] * (self.value_range is not None)):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Floats [..., 3, H, W] from 0 to 1, as the network reads them."""
        mean, std = self._statistics(pixels)
        return (pixels - mean) / std

    def restore(self, normalised: Tensor) -> Tensor:
        """The inverse of `normalise`."""
        mean, std = self._statistics(normalised)
        return normalised * std + mean

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.mean)[:, None, None], like.new_tensor(self.std)[:, None, None]
