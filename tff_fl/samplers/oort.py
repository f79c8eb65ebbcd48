"""Oort (Lai et al. 2021): prefers clients that have much to teach and do not hold up a round."""

import dataclasses
import math
import numbers

import numpy as np

from tff_fl import Sampler, SamplerContext

# The authors' constants, from FedScale.
_CLIP = 0.9  # The quantile at which utilities are capped.
_CUT_OFF = 0.05  # Known clients compete if they have this share of the best loser's score...
_KNOWN_PER_SEAT = 10  # ...or are among so many of the best.
_NEW_PER_SEAT = 5
_FLAT, _SHARP = 0.1, 5  # The relative changes of utility at which the pacer acts.


@dataclasses.dataclass(frozen=True)
class Oort(Sampler):
    """Draws known clients by their utility, and fills the other seats with new ones.

    A client's utility is its examples times the root mean square of their losses. Its score adds a
    bonus for not having been chosen lately, and shrinks if it is slower than the preferred time.
    Formulas and defaults are those of the authors' code in FedScale; see docs/papers.md.

    Attributes:
      penalty: A client that needs t seconds, over the preferred T, has its score multiplied by
        (T / t) ** penalty. This is the paper's alpha. Without a clock it has no effect.
      percentile: T is at first this percentile of all clients' times. At 100 nobody is slow.
      pacer_rounds: How often the pacer compares the utility that was gathered with that before.
      pacer_step: What it adds to the percentile if that utility has stopped changing.
      exploration: The share of the seats that go to new clients at first.
      exploration_decay: The factor on that share in every round.
      min_exploration: The share's lower limit.
    """

    penalty: float = 2.0
    percentile: float = 30.0
    pacer_rounds: int = 20
    pacer_step: float = 5.0
    exploration: float = 0.9
    exploration_decay: float = 0.98
    min_exploration: float = 0.3
    reads_losses = True

    def __post_init__(self) -> None:
        shares = dict.fromkeys(("exploration", "exploration_decay", "min_exploration"), 1)
        for name, most in {"penalty": 100, "percentile": 100, "pacer_step": 100, **shares}.items():
            if not 0 <= getattr(self, name) <= most:
                raise ValueError(f"{name} is {getattr(self, name)}; give from 0 to {most}.")
        if not (isinstance(self.pacer_rounds, numbers.Integral) and self.pacer_rounds > 0):
            raise ValueError(f"pacer_rounds is {self.pacer_rounds}; give a whole number above 0.")

    def choose(self, context: SamplerContext) -> np.ndarray:
        state, count, generator = context.state, context.count, context.generator()
        if context.round == 1:
            state["utility"] = context.examples_per_round.astype(float)
            state["percentile"], state["gathered"] = self.percentile, np.zeros(0)
            state["exploited"] = np.zeros(0, int)
            return generator.choice(context.ids, count, replace=False)
        self._update_utilities(context)
        self._pace(context)

        known, new = np.flatnonzero(context.last_chosen), np.flatnonzero(context.last_chosen == 0)
        share = self.exploration * self.exploration_decay ** (context.round - 1)
        new_seats = min(int(count * max(share, self.min_exploration)), len(new))
        known_seats = count - new_seats  # Round 1 has made that many known.
        speed = self._speed_factors(context)

        scores = self._scores(context, known) * speed[known]
        best_loser = -np.sort(-scores)[min(known_seats, len(known) - 1)]
        rivals = max(
            int(np.sum(scores >= _CUT_OFF * best_loser)), _KNOWN_PER_SEAT * known_seats + 1
        )
        state["exploited"] = known[_draw_among_best(generator, scores, rivals, known_seats)]
        promise = state["utility"][new] * speed[new]
        explored = new[_draw_among_best(generator, promise, _NEW_PER_SEAT * new_seats, new_seats)]
        return context.ids[np.r_[explored, state["exploited"]]]

    def _update_utilities(self, context: SamplerContext) -> None:
        """Takes in the last round. A chosen client that gave no loss gets the others' mean."""
        shown = context.examples_per_round * context.rms_loss
        answered = (context.last_trained == context.round - 1) & np.isfinite(shown)
        chosen, utility = context.last_chosen == context.round - 1, context.state["utility"]
        utility[chosen] = shown[answered].sum() / max(answered.sum(), 1)
        utility[answered] = shown[answered]

    def _pace(self, context: SamplerContext) -> None:
        """Allows slower clients once the utility is flat, and fewer if it changes sharply."""
        state, window = context.state, self.pacer_rounds
        latest = state["utility"][state["exploited"]]
        gathered = np.r_[state["gathered"], latest.sum() / max(len(latest), 1)][-2 * window :]
        state["gathered"] = gathered
        if len(gathered) == 2 * window and (context.round - 1) % window == 0:
            before, since = gathered[:window].sum(), gathered[window:].sum()
            if abs(since - before) <= _FLAT * before:
                state["percentile"] = min(state["percentile"] + self.pacer_step, 100.0)
            elif abs(since - before) >= _SHARP * before:
                state["percentile"] = max(state["percentile"] - self.pacer_step, self.pacer_step)

    def _speed_factors(self, context: SamplerContext) -> np.ndarray:
        if context.seconds is None:
            return np.ones(len(context.ids))
        preferred = _quantile(context.seconds, context.state["percentile"] / 100)
        is_slow = context.seconds > preferred
        ratios = np.divide(preferred, context.seconds, out=np.ones(len(is_slow)), where=is_slow)
        return ratios**self.penalty

    def _scores(self, context: SamplerContext, known: np.ndarray) -> np.ndarray:
        """The capped utilities on a scale from 0 to 1, plus the bonus for time away."""
        utility = context.state["utility"]
        positive = utility[utility > 0] if utility.any() else utility
        lowest = 0.999 * positive.min()
        capped = np.minimum(utility[known], _quantile(positive, _CLIP))
        bonus = np.sqrt(0.1 * math.log(context.round - 1) / context.last_chosen[known])
        return np.abs((capped - lowest) / max(positive.max() - lowest, 1e-4) + bonus)


def _quantile(values: np.ndarray, share: float) -> float:
    return np.sort(values)[min(int(len(values) * share), len(values) - 1)]


def _draw_among_best(
    generator: np.random.Generator, scores: np.ndarray, rivals: int, seats: int
) -> np.ndarray:
    """Returns places in `scores`, drawn in proportion to them from the `rivals` highest."""
    if not seats:
        return np.zeros(0, int)
    best = np.argsort(-scores, kind="stable")[:rivals]
    weights = np.maximum(scores[best], 1e-30)  # A score of zero can still fill a seat.
    return generator.choice(best, seats, replace=False, p=weights / weights.sum())
