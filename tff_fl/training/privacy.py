"""What a run must hold to, so that the epsilon which it reports is true."""

from tff_fl.data import FederatedData
from tff_fl.rounds.privacy import Privacy


def require_accountable(privacy: Privacy, data: FederatedData) -> None:
    privacy.epsilon(1, len(data.train))  # It refuses a delta that protects nobody.
    if data.scaling is not None or data.imputed:
        use = "fill in missing cells" if data.imputed else "scale the features"
        raise ValueError(
            f"Epsilon would not hold: a mean over all clients, with no noise, served to {use}. "
            "Fill in and scale a table with public figures, and pass --noscale_features (in "
            "Python, scale_features=False). Time series are always scaled, so they allow only "
            "--clip_norm."
        )
