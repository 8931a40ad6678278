"""Where each public name is defined. `__init__.py` lists them, and loads this on first use."""

# ruff: noqa: F401
from keras_sharded_emb.distributed.job import init, rank, size
from keras_sharded_emb.distributed.ledgers import traffic
from keras_sharded_emb.kernels import active_kernels
from keras_sharded_emb.layers.collection import EmbeddingCollection
from keras_sharded_emb.layers.embedding import DynamicEmbedding, ShardedEmbedding
from keras_sharded_emb.layers.groups import GroupEmbedding
from keras_sharded_emb.serving.predictor import Predictor
from keras_sharded_emb.storage.callback import Checkpoint
from keras_sharded_emb.storage.checkpoint import restore, save
from keras_sharded_emb.storage.export import export
from keras_sharded_emb.storage.pretrained import load_rows, to_keras_embedding
from keras_sharded_emb.tables.optimizers import RowWiseAdagrad
from keras_sharded_emb.tables.specs import Feature, Table
from keras_sharded_emb.training.distribute import distribute
from keras_sharded_emb.training.global_batch import all_gather, global_sum
from keras_sharded_emb.training.optimizer import DistributedOptimizer
from keras_sharded_emb.training.replicas import broadcast_variables
from keras_sharded_emb.training.statistics import TableStatistics
