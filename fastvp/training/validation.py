"""When a run is validated, and on which clips."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastvp.data import Clips
from fastvp.output.pictures import contact_sheet
from fastvp.runs.recipes import Recipe
from fastvp.runs.settings import Settings
from fastvp.training.corpus import Corpus
from fastvp.training.evaluation import measure_field, score
from fastvp.training.processes import Processes

#: All validations together score at most this share of the pixels that are trained on. Runs on crops take
#: minutes, and their validations are of whole frames, so they get less.
SHARE, SHARE_WITH_CROPS = 1 / 2, 1 / 8
#: Those runs validate at most so often, and less if each would then choose the best model on fewer clips than this.
MOST_VALIDATIONS, FEWEST_CLIPS = 10, 16


def _largest(clips: Clips) -> int:
    return max(height * width for height, width in clips.sizes)


class Validation:
    """Scores a fixed, evenly spaced set of held-out clips, on whole frames.

    Args:
        corpus: the run's data, with held-out clips.
        trained: the training clips, as they are cropped.
        settings: the run's.
        count: how many clips to score. By default, as many as the run's length allows.
    """

    def __init__(self, corpus: Corpus, trained: Clips, settings: Settings, count: int | None) -> None:
        assert corpus.held_out is not None
        self.corpus, self.clips, self.settings = corpus, corpus.held_out, settings
        self._trained = trained
        self._is_cropped = trained is not corpus.whole
        self._pixel_ratio = _largest(trained) / _largest(self.clips)
        self.interval = self._interval(settings.recipe)
        count = count or self.affordable(settings.recipe)
        self.indices = [(2 * i + 1) * len(self.clips) // (2 * count) for i in range(count)]
        self._field = measure_field(self.clips, self.indices, corpus.scale) if corpus.scale else None

    def _allowance(self, recipe: Recipe) -> int:
        """How many clips all the validations of a run may score together."""
        share = (SHARE_WITH_CROPS if self._is_cropped else SHARE) * self._pixel_ratio
        return int(share * recipe.total_steps(len(self._trained)) * recipe.batch_size)

    def _interval(self, recipe: Recipe) -> int:
        total, usual = recipe.total_steps(len(self._trained)), recipe.validation_steps(len(self._trained))
        if self.corpus.split != "val":
            return total
        if recipe.val_every or not self._is_cropped:
            return usual
        validations = self._allowance(recipe) // min(FEWEST_CLIPS, len(self.clips))
        return max(usual, math.ceil(total / max(1, min(MOST_VALIDATIONS, validations))))

    def affordable(self, recipe: Recipe) -> int:
        """How many clips each validation of a run with this recipe may score."""
        validations = math.ceil(recipe.total_steps(len(self._trained)) / self._interval(recipe))
        return min(len(self.clips), max(1, self._allowance(recipe) // validations))

    def run(
        self, processes: Processes, model: nn.Module, dtype: torch.dtype
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        """The scores of all the clips, and a picture of this process's last one."""
        recipe, picture = self.settings.recipe, None

        def draw(done: float, predicted: Tensor, targets: Tensor) -> None:
            nonlocal picture
            if done == 1:
                picture = contact_sheet(targets[0], predicted[0], is_field=bool(self._field))

        clips_in_a_pass = recipe.batch_size / (processes.count * recipe.accumulate)
        result = score(
            processes,
            model,
            self.clips,
            self.indices,
            in_frames=self.settings.model.in_frames,
            horizon=self.settings.horizon,
            batch_size=math.ceil(clips_in_a_pass * min(1, self._pixel_ratio)),
            dtype=dtype,
            field=self._field,
            workers=self.corpus.workers,
            after_batch=draw,
        )
        return result["subsets"]["all"], picture
