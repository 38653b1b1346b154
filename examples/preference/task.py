"""Translation in which each sentence also has a worse translation, in `<split>.rejected`."""

from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask


class PreferenceDataset(LanguagePairDataset):
    """A batch has two rows per sentence. Its `pairs` are the chosen one's, and the rejected's."""

    def __init__(self, chosen: LanguagePairDataset, rejected: list[Any]) -> None:
        self.__dict__.update(vars(chosen), rejected=rejected)
        self.tgt_sizes = np.maximum(chosen.tgt_sizes, list(map(len, rejected)))

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return 2 * super().num_tokens_vec(indices)

    def collater(self, samples: list[Any], pad_to_length: Any = None) -> Any:
        worse = [{**item, "target": self.rejected[item["id"]]} for item in samples]
        # The collater sorts the rows. With their places for ids, it says how.
        rows = [{**item, "id": place} for place, item in enumerate([*samples, *worse])]
        if batch := super().collater(rows, pad_to_length):
            batch["pairs"] = batch["id"].argsort().view(2, -1).T
            batch["id"] = batch["id"].new_tensor([item["id"] for item in samples] * 2)[batch["id"]]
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
