"""The weights with which divergences join a cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass

from .checks import check_choice, check_range

DIVERGENCES = ("forward", "reverse", "jsd")


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What `linear_objective` makes of its views and teachers. The default is cross-entropy.

    Attributes:
        scored_views: how many views have a cross-entropy and learn from the teachers.
        kl_weight: the weight of the symmetric KL between two views.
        kl_on_ignored: count that KL at ignored positions too.
        teacher_weight: α, the teachers' share of a view's score.
        temperature: T, which divides the teachers' and the view's logits in their KL.
        divergence: between the teachers' t and a view's s: "forward" is KL(t‖s), "reverse" is
            KL(s‖t), and "jsd" is the mean of KL(t‖m) and KL(s‖m), with m = (s + t) / 2.
        likelihood_weight: the weight of a view's cross-entropy, if that is not 1 - α.
    """

    scored_views: int = 1
    kl_weight: float = 0.0
    kl_on_ignored: bool = False
    teacher_weight: float = 0.0
    temperature: float = 1.0
    divergence: str = "forward"
    likelihood_weight: float | None = None

    def __post_init__(self) -> None:
        if self.scored_views not in (0, 1, 2):
            raise ValueError(f"scored_views must be 0, 1 or 2, got {self.scored_views}")
        check_range("kl_weight", self.kl_weight)
        check_range("teacher_weight", self.teacher_weight, 0, 1)
        check_range("temperature", self.temperature, open_low=True)
        check_choice("divergence", self.divergence, DIVERGENCES)
        check_range("likelihood_weight", self.likelihood_share)

    @property
    def likelihood_share(self) -> float:
        given = self.likelihood_weight
        return 1 - self.teacher_weight if given is None else given

    def check_against(self, views: int, teachers: int) -> None:
        if views not in (1, 2):
            raise ValueError(f"views must hold one or two tensors, got {views}")
        if views == 1 and (self.scored_views != 1 or self.kl_weight or self.kl_on_ignored):
            raise ValueError(f"{self} needs two views, got one")
        if self.teacher_weight and not teachers:
            raise ValueError(f"teacher_weight is {self.teacher_weight}, but there are no teachers")
        if teachers and not self.scored_views:
            raise ValueError("only a scored view learns from teachers, but scored_views is 0")


CROSS_ENTROPY = Terms()
