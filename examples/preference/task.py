"""Translation in which each sentence also has a worse translation, in `<split>.rejected`."""

from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset
from fairseq.data.data_utils import collate_tokens
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask


class PreferenceDataset(LanguagePairDataset):
    """A batch also has `pairs`, `[B, 2, T]`: each sentence's chosen and rejected translation."""

    def __init__(self, chosen: LanguagePairDataset, rejected: list[Any]) -> None:
        self.__dict__.update(vars(chosen), rejected=rejected)
        self.tgt_sizes = np.maximum(chosen.tgt_sizes, list(map(len, rejected)))

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return 2 * super().num_tokens_vec(indices)

    def collater(self, samples: list[Any], pad_to_length: Any = None) -> Any:
        if batch := super().collater(samples, pad_to_length):
            both = [x for i in batch["id"].tolist() for x in (self[i]["target"], self.rejected[i])]
            batch["pairs"] = collate_tokens(both, self.tgt_dict.pad()).unflatten(0, (-1, 2))
        return batch


@register_task("preference_translation", dataclass=TranslationConfig)
class PreferenceTask(TranslationTask):
    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        super().load_dataset(split, epoch, combine, **kwargs)
        path, chosen = Path(self.cfg.data, f"{split}.rejected"), self.datasets[split]
        with path.open(encoding="utf-8-sig") as file:
            rejected = [self.tgt_dict.encode_line(x, add_if_not_exist=False).long() for x in file]
        if len(rejected) != len(chosen):
            raise ValueError(f"{path} has {len(rejected)} lines, and {split} has {len(chosen)}")
        self.datasets[split] = PreferenceDataset(chosen, rejected)
