"""Where each public name is defined. `__init__.py` lists them, and loads this on first use."""

# `import X as X` tells type checkers that the name is exported.
from keras_sharded_emb.distributed.job import init as init
from keras_sharded_emb.distributed.job import traffic as traffic
from keras_sharded_emb.embedding.layers.collection import EmbeddingCollection as EmbeddingCollection
from keras_sharded_emb.embedding.layers.embedding import DynamicEmbedding as DynamicEmbedding
from keras_sharded_emb.embedding.layers.embedding import ShardedEmbedding as ShardedEmbedding
from keras_sharded_emb.embedding.layers.groups import GroupEmbedding as GroupEmbedding
from keras_sharded_emb.embedding.layers.interaction import DotInteraction as DotInteraction
from keras_sharded_emb.embedding.retrieval.metrics import MeanReciprocalRank as MeanReciprocalRank
from keras_sharded_emb.embedding.retrieval.metrics import NDCGAtK as NDCGAtK
from keras_sharded_emb.embedding.retrieval.metrics import RecallAtK as RecallAtK
from keras_sharded_emb.embedding.retrieval.softmax_loss import SoftmaxLoss as SoftmaxLoss
from keras_sharded_emb.embedding.retrieval.top_k import TopK as TopK
from keras_sharded_emb.embedding.tables.table import Feature as Feature
from keras_sharded_emb.embedding.tables.table import Table as Table
from keras_sharded_emb.format.specs.disk import Disk as Disk
from keras_sharded_emb.kernels import active_kernels as active_kernels
from keras_sharded_emb.saving.checkpoint.during_fit.callback import Checkpoint as Checkpoint
from keras_sharded_emb.saving.checkpoint.pretrained import load_rows as load_rows
from keras_sharded_emb.saving.checkpoint.pretrained import to_keras_embedding as to_keras_embedding
from keras_sharded_emb.saving.checkpoint.restoring import load_model as load_model
from keras_sharded_emb.saving.checkpoint.restoring import restore as restore
from keras_sharded_emb.saving.checkpoint.saving import save as save
from keras_sharded_emb.saving.export.export import export as export
from keras_sharded_emb.saving.publisher import Publisher as Publisher
from keras_sharded_emb.serving.predictor import Predictor as Predictor
from keras_sharded_emb.training.distribute import distribute as distribute
from keras_sharded_emb.training.optimizers.row_wise_adagrad import RowWiseAdagrad as RowWiseAdagrad
from keras_sharded_emb.training.optimizers.wrapper import (
    DistributedOptimizer as DistributedOptimizer,
)
from keras_sharded_emb.training.ranks import all_gather as all_gather
from keras_sharded_emb.training.ranks import global_sum as global_sum
from keras_sharded_emb.training.ranks import rank as rank
from keras_sharded_emb.training.ranks import size as size
from keras_sharded_emb.training.replicas.broadcast import broadcast_variables as broadcast_variables
from keras_sharded_emb.training.statistics import TableStatistics as TableStatistics
from keras_sharded_emb.training.step.precomputed import PrecomputedLoss as PrecomputedLoss
