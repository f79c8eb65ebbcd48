"""Reads data sets, and deals their examples to clients. See docs/data.md."""

from tff_fl.data.client_data import from_client_data, open_client_data
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.scaling import Scaling
from tff_fl.data.devices import ClientTiers, Devices
from tff_fl.data.in_memory import from_arrays
from tff_fl.data.interactions.interaction_data import InteractionData
from tff_fl.data.interactions.loading import load_interactions
from tff_fl.data.loading import from_frame, load
from tff_fl.data.mapped.conversion import convert
from tff_fl.data.schemas.schema import Schema
from tff_fl.data.series.forecasting import load_series
from tff_fl.data.series.series_data import SeriesData
from tff_fl.data.text.loading import load_text
from tff_fl.data.text.speeches import SpeechData, load_speeches
from tff_fl.data.text.words import TextData

__all__ = [
    "ClientTiers",
    "Devices",
    "FederatedData",
    "InteractionData",
    "Population",
    "Scaling",
    "Schema",
    "SeriesData",
    "SpeechData",
    "TextData",
    "convert",
    "from_arrays",
    "from_client_data",
    "from_frame",
    "load",
    "load_interactions",
    "load_series",
    "load_speeches",
    "load_text",
    "open_client_data",
]
