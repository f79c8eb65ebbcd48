"""What a round is made of, for a rule or a round of your own. See docs/hooks.md."""

from tff_fl.client.layer_names import weights_of_layers
from tff_fl.client.objective import Batch
from tff_fl.client.rule import Rule, Update
from tff_fl.client.rule_client import RuleClient
from tff_fl.client.rule_server import RuleServer
from tff_fl.client.spec import Weights
from tff_fl.rounds.info import Process, ProcessInfo, Trained, Variant
from tff_fl.rounds.metrics import round_metrics
from tff_fl.rounds.privacy import Privacy
from tff_fl.rounds.process import StatefulProcess, learning_process
from tff_fl.rounds.server import build_initialize
from tff_fl.rounds.tracing import client_type, local_computation

__all__ = [
    "Batch",
    "Privacy",
    "Process",
    "ProcessInfo",
    "Rule",
    "RuleClient",
    "RuleServer",
    "StatefulProcess",
    "Trained",
    "Update",
    "Variant",
    "Weights",
    "build_initialize",
    "client_type",
    "learning_process",
    "local_computation",
    "round_metrics",
    "weights_of_layers",
]
