"""What a run must hold to, so that the epsilon which it reports is true."""

from tff_fl.data import FederatedData, SpeechData
from tff_fl.rounds.privacy import Privacy

# Two records' parameters are compared only where both have them, and older runs lack these. So
# they are recorded with the loop's options, where a missing one stands for its default.
LATER_PARAMETERS = ("privacy.sampling", "privacy.clip_quantile", "privacy.target_epsilon")


def later_options(privacy: Privacy | None) -> dict[str, object]:
    if privacy is None:
        return {}
    return {"clip_quantile": privacy.clip_quantile, "target_epsilon": privacy.target_epsilon}


def require_accountable(privacy: Privacy, data: FederatedData, total_rounds: int) -> None:
    spent = privacy.epsilon(total_rounds, len(data.train))  # It refuses a delta that is too large.
    if privacy.target_epsilon is not None and spent > privacy.target_epsilon:
        raise ValueError(
            f"{total_rounds} rounds on {len(data.train)} clients would spend an epsilon of "
            f"{spent:.4g}, and target_epsilon is {privacy.target_epsilon:g}. Ask for fewer rounds, "
            "or start a new run with the target set for this many."
        )
    if isinstance(data, SpeechData):
        raise ValueError(
            "Epsilon would not hold: the vocabulary comes from all clients' words, with no noise, "
            "so one client can change the others' tokens. Make the tokens with a public "
            "vocabulary, and pass them to tff_fl.data.from_arrays with task='tokens'."
        )
    if data.settings.get("scale_channels"):
        raise ValueError(
            "Epsilon would not hold: a mean over all clients, with no noise, served to scale the "
            "channels. Leave out scale_channels, and give the model a Rescaling layer with public "
            "figures."
        )
    if data.scaling is not None or data.imputed:
        use = "fill in missing cells" if data.imputed else "scale the features"
        raise ValueError(
            f"Epsilon would not hold: a mean over all clients, with no noise, served to {use}. "
            "Fill in and scale a table with public figures, and pass --noscale_features (in "
            "Python, scale_features=False). Time series are always scaled, so they allow only "
            "--clip_norm."
        )
    if data.target_scaling is not None:
        raise ValueError(
            "Epsilon would not hold: a mean over all clients, with no noise, served to scale the "
            "targets. Scale them with public figures, and pass --noscale_targets (in Python, "
            "scale_targets=False)."
        )
