"""Fine-tuning a head and the backbone's norm layers on the support set."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.baselines.base import Baseline, Source, check_positive
from cnaps.compute.chunks import Chunks
from cnaps.compute.sharing import view_of
from cnaps.config.limits import check_limits
from cnaps.embedder import runs_in_half
from cnaps.features.crops import random_crops
from cnaps.heads.base import class_means
from cnaps.likelihoods import one_hot
from episodes.batches import Images
from episodes.classes import Labels


class FineTuning(Baseline):
    """Adam on the support set's cross-entropy, with a cosine head that starts at the class means.

    The norm layers' scales and shifts are tuned. Batch norms keep their running statistics.

    Args:
        steps: Steps on the whole support set.
        learning_rate: Adam's rate for the norm layers.
        head_learning_rate: Its rate for the head, whose rows start as means of unit vectors.
        stages: How many of the backbone's last stages have their norms tuned. 0 tunes the head alone.
        scale: What the cosines are multiplied by.
        temperature: What the queries' logits are divided by. Without it, an evaluation fits one.
        crops: Each step sees fresh random crops, as the steps of `adapt` do. The head alone gets none.
        seed: Picks the crops.

    Raises:
        ValueError: If a setting is outside its range.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import FineTuning
        >>> method = FineTuning(CNAPs.pretrained("resnet18"), steps=2)
        >>> method(["examples/0/0.jpg", "examples/1/0.jpg"], ["owl", "wren"], "photos").shape
        torch.Size([1, 2])
    """

    name = "fine-tuning"
    choices = {"learning_rate": (0.003, 0.01, 0.03), "head_learning_rate": (0.001, 0.003)}

    def __init__(
        self,
        backbone: Source,
        steps: int = 10,
        learning_rate: float = 0.01,
        head_learning_rate: float = 0.003,
        stages: int = 4,
        scale: float = 10.0,
        temperature: float | None = None,
        crops: bool = True,
        seed: int = 0,
    ) -> None:
        check_positive(learning_rate=learning_rate, head_learning_rate=head_learning_rate, scale=scale)
        check_limits({"steps": steps, "seed": seed})
        if stages < 0:
            raise ValueError(f"stages must be at least 0, not {stages}")
        super().__init__(backbone, temperature)
        self.steps, self.stages, self.scale = steps, stages, scale
        self.crops, self.seed = crops, seed
        self.learning_rate, self.head_learning_rate = learning_rate, head_learning_rate

    @property
    def is_frozen(self) -> bool:
        return self.stages == 0 and super().is_frozen

    @torch.no_grad()
    def __call__(self, support: Images, labels: Labels, query: Images) -> Tensor:
        if not self.stages:
            return super().__call__(support, labels, query)
        tuned, chunks = view_of(self.extractor.backbone), Chunks(self.extractor.chunk_size)
        norms = []
        for name in (name for names in tuned.film_layers[-self.stages :] for name in names):
            for key, value in list((norm := tuned.net.get_submodule(name)).named_parameters()):
                norms.append(nn.Parameter(value.detach().clone()))
                setattr(norm, key, norms[-1])

        half = runs_in_half(self.extractor.precision, tuned)

        def embed(images: Tensor) -> Tensor:
            with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
                return tuned(images).to(images.dtype)

        pixels = self.extractor.pixels(support, reused=True)
        generator = torch.Generator().manual_seed(self.seed)

        def embed_crops(part: slice) -> Tensor:
            # One image at a time, so that the crops don't depend on the chunk size.
            crops = (random_crops(image, generator) for image in pixels[part].split(1))
            return embed(torch.cat(list(crops)) if self.crops else pixels[part])

        features = chunks.map(embed, pixels)
        head = self._tune(features, one_hot(labels, features), embed_crops, norms)
        queries = chunks.map(embed, self.extractor.pixels(query))
        return self.probabilities(self._scores(head, queries))

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        return self._scores(self._tune(support, targets, support.__getitem__, []), query)

    def _tune(
        self, features: Tensor, targets: Tensor, embed: Callable[[slice], Tensor], norms: list[nn.Parameter]
    ) -> Tensor:
        """The head [way, d]. `embed` gives a part of the support set's features under the present `norms`."""
        head = nn.Parameter(class_means(F.normalize(features), targets))
        groups: list[dict] = [{"params": [head], "lr": self.head_learning_rate}, {"params": norms}]
        adam = torch.optim.Adam(groups, self.learning_rate)
        with torch.enable_grad():
            for _ in range(self.steps):
                for part in Chunks(self.extractor.chunk_size).slices(len(targets)):
                    loss = F.cross_entropy(self._scores(head, embed(part)), targets[part], reduction="sum")
                    (loss / len(targets)).backward(inputs=[head, *norms])
                adam.step()
                adam.zero_grad()
        return head.detach()

    def _scores(self, head: Tensor, features: Tensor) -> Tensor:
        return self.scale * F.normalize(features) @ F.normalize(head).T
