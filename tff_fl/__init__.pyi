# The public names, listed here alone: `__init__.py` reads this file to load each at first use.
from tff_fl import aggregators as aggregators
from tff_fl import data as data
from tff_fl import models as models
from tff_fl import rounds as rounds
from tff_fl import rules as rules
from tff_fl import runtime as runtime
from tff_fl import schedules as schedules
from tff_fl import slicing as slicing
from tff_fl import testing as testing
from tff_fl import training as training
from tff_fl.aggregators.robust import RobustAggregator as RobustAggregator
from tff_fl.algorithms.fed_avg import build_fed_avg as build_fed_avg
from tff_fl.algorithms.fed_buff import build_fed_buff as build_fed_buff
from tff_fl.algorithms.fed_sgd import build_fed_sgd as build_fed_sgd
from tff_fl.algorithms.gossip.builder import build_gossip as build_gossip
from tff_fl.algorithms.gossip.mixing import mixing_matrix as mixing_matrix
from tff_fl.algorithms.keyed import build_keyed_fed_avg as build_keyed_fed_avg
from tff_fl.algorithms.scaffold import build_scaffold as build_scaffold
from tff_fl.algorithms.scaffold import build_scaffold_round as build_scaffold_round
from tff_fl.algorithms.submodel import build_submodel_fed_avg as build_submodel_fed_avg
from tff_fl.algorithms.submodel_parts import build_client_update as build_client_update
from tff_fl.algorithms.submodel_parts import build_select as build_select
from tff_fl.algorithms.submodel_parts import build_server_update as build_server_update
from tff_fl.algorithms.submodel_parts import build_sparse_mean as build_sparse_mean
from tff_fl.evaluation.batch_norm import recompute_batch_norm as recompute_batch_norm
from tff_fl.evaluation.process import build_evaluation as build_evaluation
from tff_fl.local.keras_model import from_keras_model as from_keras_model
from tff_fl.rounds.client import Client as Client
from tff_fl.rounds.info import ProcessInfo as ProcessInfo
from tff_fl.rounds.privacy import Privacy as Privacy
from tff_fl.rounds.rule import Rule as Rule
from tff_fl.slicing import plan_submodel as plan_submodel
from tff_fl.slicing import register_layer_rule as register_layer_rule
from tff_fl.stores.disk import DiskStore as DiskStore
from tff_fl.stores.store import MemoryStore as MemoryStore

__version__: str
